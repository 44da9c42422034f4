"""Fine-tuning against training from scratch: from five classes of Fashion-MNIST to the other five."""

import os
import tempfile
from functools import partial

import torch

import fmlab
from benchmarks.measure import time_call_on_one_thread
from fmlab.objectives.preconditioning import build_predictor

STEP_COUNT = 1200
SCRATCH_STEP_COUNTS = (300, 600, 1200)
TUNING_STEP_COUNTS = (100, 200, 400)
PRETRAINING_CLASSES = (0, 2, 3, 5, 9)  # T-shirt, pullover, dress, sandal, ankle boot


def compute_held_out_loss(flow: fmlab.Flow) -> float:
    """On 1,024 images. The log's own figure uses more images in a longer run, so it does not compare."""

    generator = torch.Generator().manual_seed(0)
    x1 = flow.units.encode(torch.from_numpy(flow.data.held_out.some(1024).rows), 0.5)
    x0, t = torch.randn(x1.shape, generator=generator), (torch.arange(len(x1)) + 0.5) / len(x1)
    net = build_predictor(flow.net, flow.method, flow.skip)
    parts = zip(*(values.to(flow.device).split(128) for values in (t, x0, x1)), strict=True)
    return float(torch.cat([flow.method.loss(net, *part) for part in parts]).mean())


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(FMLAB_HOME=directory, FMLAB_QUIET="1")
        data = fmlab.open_dataset("fashion-mnist").train
        is_first = sum(data.labels == label for label in PRETRAINING_CLASSES).astype(bool)
        init = fmlab.train(data.rows[is_first], steps=STEP_COUNT)
        runs = {f"from scratch, {count} steps": {"steps": count} for count in SCRATCH_STEP_COUNTS}
        runs |= {f"init=, {count} steps": {"steps": count, "init": init} for count in TUNING_STEP_COUNTS}
        for name, settings in runs.items():
            flow, seconds = time_call_on_one_thread(partial(fmlab.train, data.rows[~is_first], **settings))
            print(f"{name}: {seconds:.0f} s, held-out loss {compute_held_out_loss(flow):.4f}", flush=True)


if __name__ == "__main__":
    main()
