"""The interface of what training minimises."""

from collections.abc import Callable
from typing import ClassVar, Protocol

from torch import Tensor

from fmlab.runtime.inference import Field


class Objective(Protocol):
    """The loss of a batch, and the meaning of the network's output. `Method` is the one for Gaussian paths."""

    noise_count: ClassVar[int]
    """If positive, `estimate_loss` also takes `uniform`, of shape (N, noise_count, *shape)."""

    @property
    def t_span(self) -> tuple[float, float]: ...

    @property
    def estimate_loss(self) -> Callable[..., Tensor]:
        """A method `(net, t, x0, x1) -> (N,)`. t, of shape (N,), is uniform on `t_span`; x0 is standard normal."""
        ...

    def field(self, net: Field) -> Field:
        """What the flow's `Dynamics` evaluates."""
        ...
