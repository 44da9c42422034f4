"""torch's global backend flags, changed for a scope and restored exactly."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def override_attribute(target: Any, name: str, value: Any) -> Iterator[None]:
    previous = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous)


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    """cuDNN rounds float32 convolutions to 10 bits by default, and users often let matrix products do so too."""
    backends: Any = torch.backends
    products = [backends.cuda.matmul, backends.mkldnn.matmul]
    with ExitStack() as stack:
        stack.enter_context(override_attribute(backends.cudnn.conv, "fp32_precision", "ieee"))
        if any(backend.fp32_precision not in ("none", "ieee") for backend in products):
            for backend in products:
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            # torch raises if its older flag disagrees with these, and its getter raises if only these were set.
            with suppress(RuntimeError):
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield
