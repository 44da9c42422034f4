"""What a network declares about the ways in which it may be run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class NetworkTraits:
    """A network class declares these as its attribute `traits`."""

    mixed_precision: bool = False
    """It is faster under 16-bit autocast, and accurate enough."""
    graph_safe: bool = False
    """`forward` has no Python state or data-dependent control flow, which a CUDA graph would freeze."""
    channels_last: bool = False
    """Its convolutions are faster with weights in that memory format."""
    can_recompute: bool = False
    """Setting its attribute `recompute` turns on activation checkpointing."""
    momentum_warmup: bool = False
    """Its early gradients go stale quickly, so Muon's momentum starts lower."""
    load_kernels: Callable[[], Any] | None = None
    """Returns the fused kernels that `forward` takes as `kernels=`."""


def get_traits(net: nn.Module | None) -> NetworkTraits:
    """A subclass may override `forward`, and a hook runs Python, so neither keeps the traits that depend on that."""
    traits = getattr(type(net), "traits", None)
    if net is None or not isinstance(traits, NetworkTraits):
        return NetworkTraits()
    is_hooked = any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in net.modules())
    if "traits" in vars(type(net)) and not is_hooked:
        return traits
    return replace(traits, graph_safe=False, load_kernels=None)


def move_network(net: nn.Module, device: torch.device) -> nn.Module:
    layout = torch.channels_last if get_traits(net).channels_last else torch.preserve_format
    return net.to(device, memory_format=layout)  # type: ignore[call-overload]
