"""Call a user's torch module without leaving a trace on it."""

from collections.abc import Callable
from typing import Any

from torch import nn


def call_in_eval_mode[Result](function: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
    """Call a module with dropout off and batch norm frozen, then restore its mode. A function is only called."""
    training = [module for module in function.modules() if module.training] if isinstance(function, nn.Module) else []
    for module in training:
        module.training = False
    try:
        return function(*arguments, **keywords)
    finally:
        for module in training:
            module.training = True
