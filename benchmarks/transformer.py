"""The transformer beside the default networks at equal steps, and data prediction for large patches.

Argument: an .npz file of 32 x 32 colour images, for the second part. Times are CPU seconds on one thread.
"""

import os
import sys
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

import fmlab
from benchmarks.measure import describe_machine, time_call_on_one_thread

STEPS = 400


def draw_series(count: int = 4000, length: int = 63) -> np.ndarray:
    """Noisy square waves of random period and phase, which no Gaussian fits."""
    generator = np.random.default_rng(0)
    phases = np.arange(length) * generator.uniform(0.1, 0.4, (count, 1)) + generator.uniform(0, 2 * np.pi, (count, 1))
    return (np.sign(np.sin(phases)) + 0.05 * generator.standard_normal((count, length)))[..., None]


def report(name: str, data: Any, net: Any, features: str | None = None) -> None:
    flow, seconds = time_call_on_one_thread(partial(fmlab.train, data, net=net, steps=STEPS))
    log = flow.run.log()
    scores = fmlab.evaluate(flow, metrics="samples", n=300, nfe=12, features=features).iloc[0]
    losses = f"held-out loss {log[0]['held_out']:.3f} to {log[-1]['held_out']:.3f}"
    print(f"{name}: {seconds:.0f} s, {losses}, {scores.name} {scores['value']:.3g}", flush=True)


if __name__ == "__main__":
    os.environ["FMLAB_QUIET"] = "1"
    print(describe_machine())
    for name, data in {"digits": "digits", "series": draw_series()}.items():
        for net in ("tiny", "transformer"):
            report(f"{name}, {net}", data, net)
    for images in sys.argv[1:]:
        large_patches = {"type": "transformer", "patch": 8}
        report("192 values a patch, width 64, data prediction", images, large_patches, "random")
        with patch("fmlab.modalities.image.needs_data_prediction", return_value=False):
            report("the same without it", images, large_patches, "random")
