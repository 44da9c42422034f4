"""Every GPU figure, through `train`, `sample` and `evaluate`. Each measurement has its own process."""

import argparse
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

import fmlab
from benchmarks.measure import call_in_new_process, describe_machine, time_call
from benchmarks.peer import Peer, count_forward_flops, draw_images
from fmlab.files import home
from fmlab.runs.run import Run
from fmlab.runtime.devices import measure_matmul_flops, select_device

PRESETS = {"cifar10-small": (128, 500), "imagenet64": (64, 128)}
"""The batch size, and the logged step at which timing ends."""
SAMPLING_NFE = 16
SAMPLING_BATCHES = 4
PLAIN = {"precision": "float32", "compile": False}
"""Eager IEEE float32: the baseline of evaluation."""


def time_training(data: Any, last_step: int, settings: dict[str, Any]) -> tuple[float, float]:
    """Seconds a step over the last log interval, and seconds from the call to step 2. No kernel is cached."""
    log_times = {}

    def watch(run: Run) -> None:
        step = run.log()[-1]["step"]
        log_times[step] = time.perf_counter()
        if step >= last_step:
            signal.raise_signal(signal.SIGINT)

    with tempfile.TemporaryDirectory() as cache_directory, suppress(KeyboardInterrupt):
        os.environ["TRITON_CACHE_DIR"] = cache_directory
        start = time.perf_counter()
        fmlab.train(data, watch=watch, **settings)
    *_, (first, first_time), (last, last_time) = log_times.items()
    return (last_time - first_time) / (last - first), log_times[2] - start


@cache
def get_compiled_peer(preset: str) -> Peer:
    return Peer(preset, compiled=True)


def time_peer_training(preset: str, step_count: int) -> float:
    """Seconds a step. The first call in a process includes compiling."""
    peer, batch_size = get_compiled_peer(preset), PRESETS[preset][0]
    return time_call(lambda: [peer.run_training_step(batch_size) for _ in range(step_count)])[1] / step_count


def time_compiled_peers() -> dict[str, float]:
    """The peers compile side by side, which takes minutes, and are then timed one after the other."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {preset: stack.enter_context(ProcessPoolExecutor(1, context)) for preset in PRESETS}
        for warmup in [pool.submit(time_peer_training, preset, 3) for preset, pool in pools.items()]:
            warmup.result()
        return {
            preset: statistics.median(pool.submit(time_peer_training, preset, 10).result() for _ in range(3))
            for preset, pool in pools.items()
        }


def report_training(with_peer: bool) -> None:
    peak = call_in_new_process(measure_matmul_flops, select_device(), 0.5)
    print(f"bf16 matrix-multiply peak: {peak / 1e12:.0f} TFLOP/s")
    peer_seconds = time_compiled_peers() if with_peer else {}
    for preset, (batch_size, last_step) in PRESETS.items():
        settings = {"preset": preset, "batch_size": batch_size, "clip": 1.0, "run": home() / preset}
        data = fmlab.open_dataset(draw_images(preset))
        data = replace(data, held_out=data.held_out.some(0))  # the peer computes no held-out loss either
        seconds, startup = call_in_new_process(time_training, data, last_step, settings)
        share = 3 * count_forward_flops(preset) * batch_size / seconds / peak
        rate = batch_size / seconds
        print(f"train {preset}: {rate:,.0f} images/s, {share:.0%} of peak, full speed in {startup:.0f} s")
        if with_peer:
            peer_rate = batch_size / peer_seconds[preset]
            print(f"  compiled torchcfm: {peer_rate:,.0f} images/s, so {rate / peer_rate:.2f}x")


def report_small_networks() -> None:
    for name, last_step in (("checkerboard", 480), ("digits", 256)):
        seconds, startup = call_in_new_process(time_training, name, last_step, {})
        eager_seconds, _ = call_in_new_process(time_training, name, 64, {"compile": False})
        print(f"train {name}: {1e3 * seconds:.2f} ms a step, full speed in {startup:.0f} s")
        print(f"  compile=False: {1e3 * eager_seconds:.2f} ms, so {eager_seconds / seconds:.1f}x")


def time_sampling(preset: str) -> tuple[int, list[float]]:
    flow = fmlab.load(home() / preset)
    batch_size = flow.batch_size()
    return batch_size, [
        time_call(lambda: flow.sample(batch_size, nfe=SAMPLING_NFE))[1] for _ in range(SAMPLING_BATCHES)
    ]


def time_peer_sampling(preset: str, batch_size: int) -> list[float]:
    peer = Peer(preset)
    return [time_call(lambda: peer.sample_batch(batch_size, SAMPLING_NFE))[1] for _ in range(2)]


def report_sampling() -> None:
    for preset in PRESETS:
        batch_size, (first, *later) = call_in_new_process(time_sampling, preset)
        peer_first, peer_later = call_in_new_process(time_peer_sampling, preset, batch_size)
        seconds = statistics.median(later)
        print(f"sample {preset}, batches of {batch_size}: first {first:.2f} s, later {seconds:.2f} s")
        print(f"  eager bf16 torchcfm: {peer_first:.2f} s and {peer_later:.2f} s", end="")
        print(f", so {peer_first / first:.2f}x and {peer_later / seconds:.2f}x")


def load_images(path: str | None) -> np.ndarray:
    """The `images` of an .npz file, or 32-pixel crops of scikit-learn's two photographs."""
    if path:
        return np.load(path)["images"]
    from sklearn.datasets import load_sample_images

    windows = [np.lib.stride_tricks.sliding_window_view(photo, (32, 32, 3)) for photo in load_sample_images().images]
    return np.concatenate([window[::12, ::12].reshape(-1, 32, 32, 3) for window in windows])


def report_evaluation(path: str | None) -> None:
    images = load_images(path)
    recipe = {"optimiser": "muon", "lr": 1e-3, "warmup": 50, "schedule": "decay", "steps": 1200}
    fast = fmlab.train(images, preset="cifar10-small", **recipe)
    plain = fmlab.load(fast.run, **PLAIN)
    for metric, count_name, counts in (("samples", "n", (256, 8192)), ("likelihood", "n_likelihood", (126, 2048))):
        rates = []
        for flow, count in ((plain, counts[0]), (fast, counts[0]), (fast, counts[1])):
            options = {"metrics": metric, count_name: count, "features": "random"}
            data = images if metric == "samples" else images[::-1].copy()  # other data, so none is held out
            scores, seconds = time_call(lambda: fmlab.evaluate(flow, data, **options))  # noqa: B023
            rates.append(count / seconds)
            print(f"evaluate {metric}, {'default' if flow is fast else PLAIN}: {rates[-1]:,.1f} rows/s", end="")
            print(f", {rates[-1] / rates[0]:.1f}x\n{scores.drop(columns='split').to_string()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", help="an .npz file with 3,000 or more 32-pixel colour `images`, to train and score")
    parser.add_argument("--no-compiled-peer", action="store_true", help="skip the slowest part")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(FMLAB_HOME=directory, FMLAB_QUIET="1")
        print(call_in_new_process(describe_machine))
        report_training(not arguments.no_compiled_peer)
        report_sampling()
        report_small_networks()
        call_in_new_process(report_evaluation, arguments.images)


if __name__ == "__main__":
    main()
