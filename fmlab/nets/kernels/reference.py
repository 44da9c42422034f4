"""The definition of each operation in plain torch. It is the CPU path, and what the fused kernels must match."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def apply_layer(layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The layer's output, and the bias that the next operation must still add (here, none)."""
    return layer(x), None


def normalize(
    x: Tensor, gamma: Tensor, beta: Tensor, bias: Tensor | None, time: Tensor | None, group_count: int, silu: bool
) -> tuple[Tensor, Tensor]:
    """GroupNorm of x + bias, then SiLU if `silu`. x has shape (N, C, H, W).

    `time` of shape (N, C) is added before the norm; of shape (N, 2C), it holds a scale and a shift for after it.
    The second result is x for the residual branch, through which a fused kernel receives that branch's gradient.
    """
    h = add(x, None, bias)
    modulates = time is not None and time.shape[1] != x.shape[1]
    if time is not None and not modulates:
        h = h + time[:, :, None, None]
    if h.is_cpu and h.dtype == torch.bfloat16:  # on few channels, the bf16 kernel is slower than two casts
        h = F.group_norm(h.float(), group_count, gamma.float(), beta.float()).bfloat16()
    else:
        h = F.group_norm(h, group_count, gamma, beta)
    if time is not None and modulates:
        scale, shift = time[:, :, None, None].chunk(2, dim=1)
        h = h * (1 + scale) + shift
    return F.silu(h) if silu else h, x


def add(x: Tensor, residual: Tensor | None, bias: Tensor | None) -> Tensor:
    """x + residual + bias, with one bias per channel."""
    if bias is not None:
        x = x + bias.to(x.dtype)[:, None, None]
    return x if residual is None else residual + x


def resample(x: Tensor, up: bool) -> Tensor:
    """Double the resolution by nearest neighbours if `up`, else halve it by averaging (odd sizes round up)."""
    if up:  # autocast interpolates in float32, which would widen the residual stream
        return F.interpolate(x, scale_factor=2.0).to(x.dtype)
    return F.avg_pool2d(x, 2, ceil_mode=True)


def concatenate(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second], dim=1)


class Kernels(NamedTuple):
    """One implementation of each operation."""

    apply_layer: Callable[..., tuple[Tensor, Tensor | None]] = apply_layer
    normalize: Callable[..., tuple[Tensor, Tensor]] = normalize
    add: Callable[..., Tensor] = add
    resample: Callable[..., Tensor] = resample
    concatenate: Callable[..., Tensor] = concatenate


REFERENCE = Kernels()
