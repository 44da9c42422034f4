"""The memory of `evaluate` at 2,048 features. A projection stands in for the network, a line for the flow."""

import os
import tempfile

import numpy as np
import torch

import fmlab
from benchmarks.measure import call_in_new_process, read_memory_gb, time_call
from fmlab.evaluation import features


def measure(n: int) -> str:
    projection = torch.randn(192, 2048) / 2000
    features.NETWORKS["projection"] = lambda device: lambda images: (images.flatten(1) @ projection.to(device)).relu()
    flow = fmlab.Flow(lambda t, x: -x / 2, fmlab.OTPath(), (3, 8, 8), units=fmlab.Pixels((3, 8, 8)))
    images, before = np.random.default_rng(0).integers(0, 256, (n, 8, 8, 3), dtype=np.uint8), read_memory_gb()
    seconds = time_call(lambda: fmlab.evaluate(flow, images, metrics="samples", features="projection", n=n, nfe=1))[1]
    return f"{n:,} real and {n:,} made images: {read_memory_gb() - before:.2f} GB more at the peak, {seconds:.0f} s"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"FMLAB_HOME": home, "FMLAB_QUIET": "1"}
        for count in (10_000, 50_000):
            print(call_in_new_process(measure, count), flush=True)
