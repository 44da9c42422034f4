"""Held-out NLL on real tables, beside a Gaussian, a tuned Gaussian mixture and a tuned kernel density estimate."""

import argparse
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.datasets import load_breast_cancer, load_sample_image, load_wine
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KernelDensity

import fmlab


def photograph() -> np.ndarray:
    """273,280 rows: the position and colour of each pixel of scikit-learn's china.jpg."""
    image = load_sample_image("china.jpg")
    return np.column_stack([*np.indices(image.shape[:2]).reshape(2, -1), image.reshape(-1, 3)]).astype(float)


TABLES = {"wine": lambda: load_wine().data, "cancer": lambda: load_breast_cancer().data, "photograph": photograph}


def tuned(make: Callable[[Any], Any], choices: list[Any], train: np.ndarray) -> Any:
    """The best on rows set aside, fitted again to all."""
    aside = min(len(train) // 5, 500)
    best = max(choices, key=lambda choice: make(choice).fit(train[aside : aside + 50_000]).score(train[:aside]))
    return make(best).fit(train)


def nll(rows: np.ndarray, seed: int, has_baselines: bool) -> list[float]:
    random = np.random.default_rng(seed)
    rows, tested = random.permutation(rows), min(len(rows) // 5, 2000)
    flow = fmlab.train(rows[tested:], seed=seed)
    # Every model is scored on whole numbers spread over ±0.5. The others train on those too, whitened.
    rows = rows + (rows == rows.round()).all(0) * random.uniform(-0.5, 0.5, rows.shape)
    ours = -flow.log_prob(rows[:tested]).mean()
    whiten = np.linalg.inv(np.linalg.cholesky(np.cov(rows[tested:].T))).T
    test, train = np.split((rows - rows[tested:].mean(0)) @ whiten, [tested])
    small = len(train) < 10_000
    mixtures = (
        [(k, floor) for k in (1, 2, 3, 5) for floor in (1e-6, 0.01, 0.1, 0.3)]
        if small
        else [(32, 1e-6), (128, 1e-6), (256, 1e-6)]
    )
    others = [GaussianMixture().fit(train)]
    if has_baselines:
        mixture = tuned(
            lambda choice: GaussianMixture(choice[0], reg_covar=choice[1], random_state=0, tol=3e-3), mixtures, train
        )
        widths = list(np.geomspace(0.03, 1.5, 12))
        others += [
            mixture,
            tuned(lambda width: KernelDensity(bandwidth=width, rtol=1e-4, breadth_first=False), widths, train),
        ]
    return [ours, *(-model.score_samples(test).mean() - np.linalg.slogdet(whiten)[1] for model in others)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of {', '.join(TABLES)}")
    parser.add_argument("--quick", action="store_true", help="skip the mixture and the kernel estimate")
    arguments = parser.parse_args()
    os.environ["FMLAB_QUIET"] = "1"
    print("nats per row: fmlab, Gaussian, mixture, kernel estimate")
    for name in arguments.names or TABLES:
        table = TABLES[name]()
        splits = 5 if len(table) < 10_000 else 1
        scores = np.array([nll(table, seed, not arguments.quick) for seed in range(splits)])
        gaps = scores[:, 0] - scores[:, 1]
        print(
            f"{name} {table.shape}: {scores.mean(0).round(2)}; less the Gaussian, by split: {gaps.round(2)}",
            flush=True,
        )
