"""The figures that the paper reports."""

import pandas as pd

# Quoted from Lipman et al. (2023), Table 1: bits/dim, FID, NFE.
PAPER_RESULTS: dict[str, dict[str, tuple[float, float, float | None]]] = {
    "cifar10": {
        "ddpm": (3.12, 7.48, 274),
        "sm": (3.16, 19.94, 242),
        "scoreflow": (3.09, 20.78, 428),
        "fm-diff": (3.10, 8.06, 183),
        "fm-ot": (2.99, 6.35, 142),
    },
    "imagenet32": {
        "ddpm": (3.54, 6.99, 262),
        "sm": (3.56, 5.68, 178),
        "scoreflow": (3.55, 14.14, 195),
        "fm-diff": (3.54, 6.37, 193),
        "fm-ot": (3.53, 5.02, 122),
    },
    "imagenet64": {
        "ddpm": (3.32, 17.36, 264),
        "sm": (3.40, 19.74, 441),
        "scoreflow": (3.36, 24.95, 601),
        "fm-diff": (3.33, 16.88, 187),
        "fm-ot": (3.31, 14.45, 138),
    },
    "imagenet128": {"fm-ot": (2.90, 20.9, None)},
}
IMAGENET_IMAGES = 1_281_167


def get_paper_results(name: str, shape: tuple[int, ...]) -> pd.DataFrame | None:
    """The paper's figures, if a training split of this name and shape is one of its data sets."""
    key = "cifar10" if (name, shape) == ("cifar10", (50_000, 32, 32, 3)) else ""
    if len(shape) == 4 and shape[0] == IMAGENET_IMAGES:
        key = f"imagenet{shape[1]}"
    columns = [f"paper's {metric} (quoted)" for metric in ("bits/dim", "FID", "NFE")]
    return pd.DataFrame.from_dict(PAPER_RESULTS[key], "index", columns=columns) if key in PAPER_RESULTS else None
