"""The one place that chooses a network's dtype, kernels, graphs and batch size. docs/gpu.md gives the evidence."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fmlab.runtime.backends import override_attribute, use_ieee_float32
from fmlab.runtime.traits import get_traits

PRECISIONS = ("float32", "bf16")
DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bf16", torch.float16: "fp16"}
FLOAT32_TOLERANCE = 1e-5
FP16_TOLERANCE = 1e-4
"""The default of a converged solve in fp16."""
MIN_FP16_TOLERANCE = 1e-4
"""A tighter tolerance would measure the network's rounding, so it gets float32."""
MAX_BATCH_ROWS = 8192


class Task(Enum):
    TRAINING = auto()
    BUDGET_SOLVE = auto()
    """A solve with a given NFE, whose own error exceeds that of any 16-bit format."""
    CONVERGED_SOLVE = auto()
    LIKELIHOOD = auto()
    REFERENCE = auto()
    """A solve against which errors are measured."""


def get_compute_capability(device: torch.device) -> int:
    """The major version of a CUDA device, and 0 for any other."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def has_bf16_tensor_cores(device: torch.device) -> bool:
    return get_compute_capability(device) >= 8


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is far slower than float32."""
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return has_bf16_tensor_cores(device)


@dataclass(frozen=True)
class Execution:
    """How one network runs for one task. The default is eager IEEE float32."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    """Of the network alone. Its inputs, its outputs and everything around it stay in float32 or wider."""
    ieee: bool = True
    """Suspend TF32 for whatever runs in float32."""
    kernels: Any = None
    graphs: bool = False
    compiled: bool = False
    autotune: bool = False
    """Let cuDNN time its algorithms for each new shape."""

    def __str__(self) -> str:
        features = {"fused kernels": self.kernels, "CUDA graphs": self.graphs, "compiled": self.compiled}
        return ", ".join([DTYPE_NAMES[self.dtype], *(name for name, is_used in features.items() if is_used)])

    def without_setup_cost(self) -> "Execution":
        """For a few calls on shapes of their own, which compiling or tuning would not repay."""
        return replace(self, compiled=False, autotune=False)

    def wrap_network(self, net: nn.Module) -> Callable[..., Tensor]:
        """`(t, x, **conditions) -> tensor of x's dtype`, or float32 if x holds indices."""
        call: Any = net if self.kernels is None else partial(net, kernels=self.kernels)
        if self.compiled:
            from torch._dynamo import config

            # All networks of a class share one allowance of shapes, and torch's 8 runs out in a notebook.
            config.recompile_limit = max(config.recompile_limit, 64)
            call = torch.compile(call, dynamic=False)
        if self.dtype == torch.float32:
            return call

        def call_with_autocast(t: Tensor, x: Tensor, **conditions: Tensor) -> Tensor:
            with torch.autocast(self.device.type, self.dtype, cache_enabled=False):  # graphs forbid the cache
                return call(t, x, **conditions).to(x.dtype if x.is_floating_point() else torch.float32)

        return call_with_autocast

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Set the current device and the backend flags, which forward and backward passes both read."""
        with ExitStack() as stack:
            if self.ieee:
                stack.enter_context(use_ieee_float32())
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
            if self.graphs:  # a caller's autocast would stay frozen in the graph
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if self.autotune:
                stack.enter_context(override_attribute(torch.backends.cudnn, "benchmark", True))
            yield


@dataclass(frozen=True)
class ExecutionPolicy:
    """A device with the user's options. None leaves a choice to the policy.

    Args:
        precision: "float32" is IEEE float32 for every task. "bf16" applies to training and to solves on a budget;
            its 8 bits cannot give a converged solve or a likelihood.
        compile: False runs plain torch operations. True adds `torch.compile` for a network without fused kernels.
    """

    device: torch.device
    precision: str | None = None
    compile: bool | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)} or None, not {self.precision!r}.")
        if self.compile not in (None, True, False):
            raise ValueError(f"compile must be True, False or None, not {self.compile!r}.")

    def choose_execution(self, task: Task, net: nn.Module | None, tolerance: float | None = None) -> Execution:
        """`net` is None for a field that is an arbitrary function. `tolerance` is an adaptive solve's."""
        if net is None:
            return Execution(self.device)
        traits = get_traits(net)
        accelerates = self.device.type == "cuda" and self.compile is not False
        has_triton = get_compute_capability(self.device) >= 8 and importlib.util.find_spec("triton")
        kernels = traits.load_kernels() if accelerates and has_triton and traits.load_kernels else None
        return Execution(
            self.device,
            self._choose_dtype(task, traits.mixed_precision, tolerance),
            ieee=task is not Task.TRAINING or self.precision == "float32",
            kernels=kernels,
            graphs=accelerates and traits.graph_safe and task is not Task.LIKELIHOOD,
            compiled=bool(self.compile) and kernels is None,
            autotune=self.device.type == "cuda" and task is Task.TRAINING,
        )

    def _choose_dtype(self, task: Task, mixed_precision: bool, tolerance: float | None) -> torch.dtype:
        if self.precision == "bf16" and task in (Task.TRAINING, Task.BUDGET_SOLVE):
            return torch.bfloat16
        if self.precision == "float32" or task is Task.REFERENCE or not mixed_precision:
            return torch.float32
        if task is Task.TRAINING:  # fp16 gradients would need loss scaling
            return torch.bfloat16 if has_native_bf16(self.device) else torch.float32
        is_tight = tolerance is not None and tolerance < MIN_FP16_TOLERANCE
        return torch.float16 if get_compute_capability(self.device) >= 7 and not is_tight else torch.float32

    def choose_tolerance(self, net: nn.Module | None) -> float:
        """The default of a converged solve."""
        dtype = self._choose_dtype(Task.CONVERGED_SOLVE, get_traits(net).mixed_precision, None)
        return FP16_TOLERANCE if dtype == torch.float16 else FLOAT32_TOLERANCE

    def choose_batch_size(self, task: Task, net: nn.Module | None, dim: int, tolerance: float | None = None) -> int:
        """Rows to solve at once, of `dim` values each. Total memory decides, not free memory, so that it repeats."""
        if self.device.type != "cuda":
            value_count = 2**16
        elif task is not Task.LIKELIHOOD:
            value_count = 2**21
        else:
            execution = self.choose_execution(task, net, tolerance)
            # The backward pass keeps up to 64 kB a value with fused 16-bit kernels, and 8 times that without.
            bytes_per_value = 2**16 if execution.kernels and execution.dtype != torch.float32 else 2**19
            memory = torch.cuda.get_device_properties(self.device).total_memory
            value_count = 2 ** ((memory // bytes_per_value).bit_length() - 1)
        return max(1, min(value_count // dim, MAX_BATCH_ROWS))
