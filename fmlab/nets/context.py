"""Encoders of a context, which networks add to their embedding of t. NaN marks a missing value."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fmlab.nets.layers import CONVOLUTIONS, init_zero

FINAL_SIDE = 4


def mark_missing(context: Tensor) -> Tensor:
    """(N, 2 C, ...): the values with 0 for NaN, then a flag for each NaN."""
    return torch.cat([context.nan_to_num(), context.isnan().to(context.dtype)], dim=1)


def _build_convolutions(shape: Sequence[int]) -> tuple[list[nn.Module], int]:
    """Layers that halve every size until a few values remain, and the number of their outputs."""
    channels, *sizes = shape
    channels *= 2
    layers: list[nn.Module] = []
    while not layers or max(sizes) > FINAL_SIDE:
        outputs = 64 if layers else 32
        layers += [
            CONVOLUTIONS[len(sizes)](channels, outputs, 5 if len(sizes) == 1 else 3, 2, 2 if len(sizes) == 1 else 1),
            nn.SiLU(),
        ]
        channels, sizes = outputs, [-(-size // 2) for size in sizes]
    return [*layers, nn.Flatten()], channels * math.prod(sizes)


class ContextEncoder(nn.Module):
    """From a vector or (C, *sizes) per row to (N, width). It starts at zero, so it can join a trained network."""

    missing: Tensor

    def __init__(self, shape: Sequence[int], width: int) -> None:
        super().__init__()
        layers, feature_count = _build_convolutions(shape) if len(shape) > 1 else ([], 2 * shape[0])
        self.features = nn.Sequential(*layers)
        self.stem = nn.Linear(feature_count, width)
        self.factors = nn.Linear(feature_count, 2 * width)
        self.products = nn.Linear(width, width)
        self.hidden = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.head = init_zero(nn.Linear(width, width))
        self.register_buffer("missing", torch.full((1, *shape), torch.nan), persistent=False)

    def forward(self, context: Tensor | None) -> Tensor:
        features = self.features(mark_missing(self.missing if context is None else context))
        first, second = self.factors(features).chunk(2, dim=1)  # variances and correlations are products
        h = self.stem(features) + self.products((3 * first * second).asinh())
        return self.head(h + self.hidden(h))


class AlignedContext(nn.Module):
    """For a context on the data's own grid: its term in the network's first feature map. It starts at zero."""

    def __init__(self, shape: Sequence[int], width: int, patch: int = 1) -> None:
        super().__init__()
        self.patch = patch
        self.stem = init_zero(CONVOLUTIONS[len(shape) - 1](2 * shape[0], width, 2 * patch + 1, patch, patch))

    def forward(self, h: Tensor, context: Tensor | None) -> Tensor:
        """`h` plus the term. A context that is None counts as all missing."""
        if context is None:
            sizes = [size * self.patch for size in h.shape[2:]]
            context = h.new_full((1, self.stem.in_channels // 2, *sizes), torch.nan)
        return h + self.stem(mark_missing(context)).to(h.dtype)
