"""The Triton kernels, each compared with its reference on the first call with new shapes or dtypes."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmlab.nets.kernels import elementwise, normalization, reference

CHECK_ROW_COUNT = 2
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""Of the error's norm, relative to the reference's."""


def _compute_results(operation: Callable[..., Any], arguments: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    """The outputs, then the gradients of the arguments that require one, for output gradients rounded to `dtype`."""
    result = operation(*arguments)
    outputs = list(result) if isinstance(result, tuple) else [result]
    inputs = [value for value in arguments if isinstance(value, Tensor) and value.requires_grad]
    if not inputs:
        return outputs
    generator = torch.Generator(outputs[0].device).manual_seed(1)
    cotangents = [torch.randn(y.shape, generator=generator, device=y.device).to(dtype).to(y.dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, cotangents)]


def measure_error(kernel: Callable[..., Any], definition: Callable[..., Any], arguments: Sequence[Any]) -> float:
    """The largest relative error in values and gradients, on random tensors like `arguments` with few rows."""
    x = arguments[0]
    differentiate = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in arguments)
    generator = torch.Generator(x.device).manual_seed(0)

    def draw_like(value: Tensor) -> Tensor:
        shape = value.shape if value.ndim == 1 else (CHECK_ROW_COUNT, *value.shape[1:])
        return torch.randn(shape, generator=generator, device=x.device).to(value.dtype).requires_grad_(differentiate)

    # The hooks hide this check from the caller's, such as those of activation checkpointing.
    with torch.autocast(x.device.type, enabled=False), torch.autograd.graph.saved_tensors_hooks(*[Tensor.detach] * 2):
        inputs = [draw_like(value) if isinstance(value, Tensor) else value for value in arguments]
        actual = _compute_results(kernel, inputs, x.dtype)
        expected = _compute_results(definition, [v.float() if isinstance(v, Tensor) else v for v in inputs], x.dtype)
    errors = [(a.detach() - e.detach()).norm() / e.detach().norm() for a, e in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max())


class CheckedKernel:
    """Calls `kernel` on the arguments that it supports and has passed a check for, and `definition` on others."""

    def __init__(
        self, kernel: Callable[..., Any], definition: Callable[..., Any], supports: Callable[..., bool]
    ) -> None:
        self.kernel = kernel
        self.definition = definition
        self.supports = supports
        self.has_failed = False
        self.implementations: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        signature = (
            torch.is_grad_enabled(),
            arguments[0].device,
            *((v.shape[1:], v.dtype, v.requires_grad) if isinstance(v, Tensor) else v for v in arguments),
        )
        if signature not in self.implementations:
            self.implementations[signature] = self.kernel if self._check(arguments) else self.definition
        return self.implementations[signature](*arguments)

    def _check(self, arguments: Sequence[Any]) -> bool:
        x = arguments[0]
        if self.has_failed or x.dtype not in TOLERANCES or not self.supports(*arguments):
            return False
        try:
            error = measure_error(self.kernel, self.definition, arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as exception:  # Triton needs a C compiler and a supported GPU, and fails in many ways
            problem = f"raised {type(exception).__name__}: {exception}"
        else:
            if error <= TOLERANCES[x.dtype]:
                return True
            problem = f"has relative error {error:.2g}"
        self.has_failed = True
        warnings.warn(
            f"The fused {self.definition.__name__} kernel, on {x.dtype} rows of shape {tuple(x.shape[1:])}, {problem}. "
            "Its slower torch reference is used instead.",
            stacklevel=2,
        )
        return False


def apply_layer(layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Leave the bias to the next kernel, which adds it at no cost. Any other kind of layer is called whole."""
    if type(layer) is nn.Conv2d:
        return layer._conv_forward(x, layer.weight, None), layer.bias
    if type(layer) is nn.Linear:
        return F.linear(x, layer.weight), layer.bias
    return reference.apply_layer(layer, x)


FUSED = reference.Kernels(
    apply_layer,
    CheckedKernel(normalization.normalize, reference.normalize, normalization.can_normalize),
    CheckedKernel(elementwise.add, reference.add, elementwise.can_add),
    CheckedKernel(elementwise.resample, reference.resample, elementwise.can_resample),
    CheckedKernel(elementwise.concatenate, reference.concatenate, elementwise.can_concatenate),
)
