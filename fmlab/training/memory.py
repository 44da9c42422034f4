"""How many examples fit in one pass. It is counted, not found by running out, which a CPU would not survive."""

import math
import os
from collections.abc import Callable

import torch
from torch import Tensor

from fmlab.runtime.devices import release_cached_memory

HEADROOM = 0.6  # the rest covers temporaries, workspaces and fragmentation
MAX_CPU_BYTES = 2 * 2**30  # a CPU gains nothing from larger passes


def measure_saved_bytes(forward: Callable[[], Tensor]) -> int:
    """The memory that `forward` keeps for the backward pass."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return sum(storages.values())


def compute_activation_budget(device: torch.device, weight_bytes: int) -> float:
    """Bytes for activations, beside the gradients of a pass, two optimizer moments and temporaries."""
    release_cached_memory(device)
    if device.type == "cuda":
        return HEADROOM * (torch.cuda.mem_get_info(device)[0] - 4 * weight_bytes)
    if device.type == "mps":
        return HEADROOM * (torch.mps.recommended_max_memory() - 5 * weight_bytes)
    # The total and not the free memory, so that a resumed run splits its batch as before and stays bit-exact.
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8 * 2**30
    return min(MAX_CPU_BYTES, HEADROOM * (total / int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 5 * weight_bytes))


def compute_even_part_size(rows: int, most: float) -> int:
    """The size of the fewest equal parts of `rows` with at most `most` each."""
    return math.ceil(rows / math.ceil(rows / max(1, int(most))))
