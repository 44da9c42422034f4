"""Gradients summed over micro-batches and ranks, in buffers whose addresses never change."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn

ALIGNMENT = 64
"""Elements. Multi-tensor kernels are slower on unaligned tensors."""


class GradientBuffer:
    """One flat tensor per dtype, so that clipping, zeroing and the all-reduce are single operations."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self.weights = weights
        sizes: dict[torch.dtype, int] = defaultdict(int)
        offsets = []
        for weight in weights:
            offsets.append(sizes[weight.dtype])
            sizes[weight.dtype] += weight.numel() + -weight.numel() % ALIGNMENT
        by_dtype = {dtype: weights[0].new_zeros(size, dtype=dtype) for dtype, size in sizes.items()}
        self.flat_tensors = list(by_dtype.values())
        self.views = [
            by_dtype[weight.dtype].as_strided(weight.shape, torch.empty_like(weight, device="meta").stride(), offset)
            for weight, offset in zip(weights, offsets, strict=True)
        ]
        self._attach()

    def accumulate(self, loss: Tensor) -> None:
        """Add the gradient of `loss`. With no `.grad` in place, autograd launches no addition per weight."""
        for weight in self.weights:
            weight.grad = None
        try:
            loss.backward()
            pairs = [(view, w.grad) for view, w in zip(self.views, self.weights, strict=True) if w.grad is not None]
            torch._foreach_add_(*map(list, zip(*pairs, strict=True)))  # type: ignore[call-overload]
        finally:
            self._attach()

    def _attach(self) -> None:
        for weight, view in zip(self.weights, self.views, strict=True):
            weight.grad = view

    def sum_over_ranks(self) -> None:
        for tensor in self.flat_tensors:
            dist.all_reduce(tensor)

    def clip(self, max_norm: float) -> None:
        norm = nn.utils.get_total_norm(self.views)
        scale = (max_norm / (norm + 1e-6)).clamp(max=1)
        for tensor in self.flat_tensors:
            tensor.mul_(scale)

    def zero(self) -> None:
        for tensor in self.flat_tensors:
            tensor.zero_()
