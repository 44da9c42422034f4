"""What the benchmarks share."""

import importlib.util
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fmlab.runtime.devices import select_device, synchronize_device

QUICK_UNET = {"width": 32, "multipliers": (1, 1, 2), "patch": 2}
"""For the experiments in docs/results.md, where scoring many samples costs as much as training."""


def describe_machine() -> str:
    device = select_device()
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type}, {torch.get_num_threads()} threads"
    )
    return f"{name}, torch {torch.__version__}"


def time_call(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work()
    synchronize_device(select_device())
    return result, time.perf_counter() - start


def time_call_on_one_thread(work: Callable[[], Any]) -> tuple[Any, float]:
    """In CPU seconds. On one thread that is the wall time of an idle machine, whatever the other cores do."""
    torch.set_num_threads(1)
    start = time.process_time()
    return work(), time.process_time() - start


def format_spread(values: list[float], digits: int = 1) -> str:
    """The median, then the range."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def call_in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """So that one measurement's memory and caches do not reach the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def read_memory_gb(field: str = "VmHWM") -> float:
    """From Linux: VmHWM is this process's peak, and RssAnon what it now holds outside the page cache."""
    lines = dict(
        line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)
    )
    return int(lines[field].split()[0]) * 1024 / 1e9


def build_torchcfm_unet(*arguments: Any, **options: Any) -> torch.nn.Module:
    # Only its networks are needed, so its __init__, which imports further packages, is not run.
    sys.modules["torchcfm"] = importlib.util.module_from_spec(importlib.util.find_spec("torchcfm"))
    from torchcfm.models.unet.unet import UNetModel

    return UNetModel(*arguments, **options)
