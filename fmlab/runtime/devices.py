"""Where networks run."""

import gc
import os
import time

import torch

from fmlab.runtime.policy import has_bf16_tensor_cores


def select_device(name: str | torch.device | None = None) -> torch.device:
    """`name`, else FMLAB_DEVICE, else the first of CUDA, MPS and CPU that exists. Each rank gets its own GPU."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [kind for kind, exists in present.items() if exists]
    name = str(name or os.environ.get("FMLAB_DEVICE") or available[0])
    if name.partition(":")[0] not in available:
        raise ValueError(f"Device {name!r} is not available; this machine has {', '.join(available)}.")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if name == "cuda" else torch.device(name)


def seed_dropout(device: torch.device, seed: int) -> None:
    """Seed the global generator of this device alone."""
    if device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        cuda = device.type == "cuda"
        (torch.cuda.default_generators[device.index] if cuda else torch.default_generator).manual_seed(seed)


def release_cached_memory(device: torch.device) -> None:
    """Memory that torch keeps from earlier work looks used to everyone else, and to our own count."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def synchronize_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def measure_matmul_flops(device: torch.device, seconds: float = 0.15) -> float:
    """The best rate of a large matrix product, in bf16 on tensor cores and otherwise in float32."""
    side = 1024 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0))
    matrix = matrix.to(device, torch.bfloat16 if has_bf16_tensor_cores(device) else torch.float32)
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        matrix @ matrix
        synchronize_device(device)
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)
