"""The transformer's default arguments, for every modality that offers it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fmlab.config.types import NetRecord
from fmlab.messages import describe_unknown_name

NET_TYPE = "transformer"


class TransformerSize(NamedTuple):
    width: int
    depth: int
    expansion: int
    max_positions: int
    """Patches grow until an image or array has no more."""


TRANSFORMER_SIZES = {
    "tiny": TransformerSize(64, 3, 2, 64),
    "small": TransformerSize(128, 4, 2, 64),
    "medium": TransformerSize(256, 8, 4, 256),
    "large": TransformerSize(768, 12, 4, 256),
}


def requests_transformer(request: Mapping[str, Any]) -> bool:
    net = request.get("net")
    return (net.get("type") if isinstance(net, dict) else net) == NET_TYPE


def _choose_patch(sizes: Sequence[int], max_positions: int) -> list[int]:
    """Powers of two. The axes with the most patches double first, so a square keeps square patches."""
    patch = [1] * len(sizes)
    while True:
        grid = [math.ceil(size / side) for size, side in zip(sizes, patch, strict=True)]
        if math.prod(grid) <= max_positions:
            return patch
        patch = [2 * side if count == max(grid) else side for side, count in zip(patch, grid, strict=True)]


def configure_transformer(shape: Sequence[int], size_name: str, **arguments: Any) -> NetRecord:
    """The record of a `Transformer` for examples of `shape`: a size of `TRANSFORMER_SIZES`, under `arguments`."""
    if size_name not in TRANSFORMER_SIZES:
        raise ValueError(describe_unknown_name("net", size_name, [*TRANSFORMER_SIZES, NET_TYPE]))
    size = TRANSFORMER_SIZES[size_name]
    net = {"type": NET_TYPE, "shape": list(shape), "width": size.width, "depth": size.depth}
    patch = _choose_patch(shape[1:], size.max_positions) or [1]
    return net | {"expansion": size.expansion, "patch": patch} | arguments


def needs_data_prediction(net: NetRecord) -> bool:
    """Whether a patch has more values than the network is wide, so that the network cannot pass its noise through."""
    if net["type"] != NET_TYPE:
        return False
    channels, *sizes = net["shape"]
    patch = net["patch"]
    return bool(channels * (patch ** len(sizes) if isinstance(patch, int) else math.prod(patch)) > net["width"])
