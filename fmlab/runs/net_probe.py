"""Recognises a user's own network by its output on a fixed input: its code is not stored, and shapes can coincide."""

from typing import Any

import torch
from torch import Tensor, nn

from fmlab.codecs import Codec
from fmlab.runtime.backends import use_ieee_float32

TIMES = (0.125, 0.375, 0.625, 0.875)
SAME_DEVICE_TOLERANCE = 1e-3  # relative to the output's norm
OTHER_DEVICE_TOLERANCE = 3e-2  # the network may use bf16 internally


def _get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@torch.no_grad()
def _call_net(net: nn.Module, inputs: dict[str, Tensor], device: torch.device) -> Tensor:
    arguments = {name: value.to(device, copy=True) for name, value in inputs.items()}
    with use_ieee_float32():
        return net(arguments.pop("t"), arguments.pop("x"), **arguments).float().cpu()


def _compute_relative_error(output: Tensor, expected: Tensor) -> float:
    return float((output - expected).norm() / expected.norm().clamp(min=1e-12))


def record_probe(
    net: nn.Module, conditions: dict[str, Tensor], units: Codec, device: torch.device
) -> dict[str, Any] | None:
    """The inputs and output of `net`, which is in eval mode. None for a stochastic network."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(len(TIMES), *units.shape, generator=generator)
    inputs = {"t": torch.tensor(TIMES), "x": units.make_probe_input(noise)}
    inputs |= {name: value.cpu()[torch.arange(len(TIMES)) % len(value)] for name, value in conditions.items()}
    output, repeated_output = (_call_net(net, inputs, device) for _ in range(2))
    if not _compute_relative_error(repeated_output, output) < SAME_DEVICE_TOLERANCE / 10:
        return None
    return {"inputs": inputs, "output": output, "device": _get_device_name(device)}


def verify_probe(net: nn.Module, probe: dict[str, Any], device: torch.device) -> None:
    """Raise ValueError unless `net`, in eval mode and with the stored weights, reproduces the stored output."""
    output, expected = _call_net(net, probe["inputs"], device), probe["output"]
    if output.shape != expected.shape:
        raise ValueError(f"its output has shape {tuple(output.shape)}, not {tuple(expected.shape)}")
    tolerance = SAME_DEVICE_TOLERANCE if probe["device"] == _get_device_name(device) else OTHER_DEVICE_TOLERANCE
    if not (error := _compute_relative_error(output, expected)) <= tolerance:
        raise ValueError(f"with the stored weights, its output on a fixed input differs by {error:.1%}")
