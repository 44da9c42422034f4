"""A training step and a sampling step on a CPU, beside torchcfm's U-Net of the same shape. Arguments: presets."""

import statistics
import sys
from collections.abc import Callable
from itertools import count
from typing import Any

import torch

from benchmarks.measure import call_in_new_process, describe_machine, format_spread, read_memory_gb, time_call
from benchmarks.peer import Peer, count_forward_flops, draw_images
from fmlab.runtime.devices import measure_matmul_flops, select_device
from fmlab.runtime.distributed import Ranks
from fmlab.training.batches import Examples
from fmlab.training.job import TrainRequest

BATCH_SIZES = {"cifar10-small": 16, "cifar10": 4}
type Steps = tuple[Callable[[], Any], Callable[[], Any]]
"""A training step and a sampling step."""


def build_our_steps(preset: str) -> Steps:
    settings = {"preset": preset, "batch_size": BATCH_SIZES[preset], "clip": 1.0, "precision": "float32"}
    job = TrainRequest(draw_images(preset), settings)
    train_step = job.build_train_step(job.resolve_settings(Ranks()), Ranks())
    batches = job.open_batches(Examples(job.data.train), train_step)
    t, x, *_ = batch = batches(0)
    train_step.choose_micro_batch(batch)
    steps = count()
    return lambda: train_step.update(step := next(steps), batches(step)), torch.no_grad()(
        lambda: train_step.ema_net(t, x)
    )


def build_peer_steps(preset: str) -> Steps:
    peer = Peer(preset)
    return lambda: peer.run_training_step(BATCH_SIZES[preset]), lambda: peer.sample_batch(BATCH_SIZES[preset], 1)


def measure_rates(build_steps: Callable[[str], Steps], preset: str) -> tuple[list[list[float]], float]:
    rates = [[BATCH_SIZES[preset] / time_call(step)[1] for _ in range(5)][2:] for step in build_steps(preset)]
    return rates, read_memory_gb()


def main() -> None:
    peak = call_in_new_process(measure_matmul_flops, select_device(), 2.0)
    print(f"{describe_machine()}; measured matrix-multiply peak {peak / 1e9:,.0f} GFLOP/s")
    for preset in sys.argv[1:] or BATCH_SIZES:
        flops, baseline = count_forward_flops(preset), []
        for name, build_steps in (("torchcfm", build_peer_steps), ("fmlab", build_our_steps)):
            rates, memory = call_in_new_process(measure_rates, build_steps, preset)
            baseline = baseline or list(map(statistics.median, rates))
            print(f"{preset}, batch {BATCH_SIZES[preset]}, {name}: peak memory {memory:.1f} GB")
            for work, values, base, passes in zip(("train", "sample"), rates, baseline, (3, 1), strict=True):
                rate = statistics.median(values)
                share = rate * passes * flops / peak
                print(
                    f"  {work:6} {format_spread(values, 2)} images/s, {rate / base:.2f}x, {share:.0%} of peak",
                    flush=True,
                )


if __name__ == "__main__":
    main()
