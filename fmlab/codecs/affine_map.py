"""An affine codec as a `torch.distributions.Transform`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Transform, constraints


class AffineMap(Transform):
    """`decode` and `encode` take batches. `log_jacobian` is the codec's: that of `encode`."""

    bijective = True

    def __init__(
        self,
        decode: Callable[[Tensor], Tensor],
        encode: Callable[[Tensor], Tensor],
        model_shape: tuple[int, ...],
        user_shape: tuple[int, ...],
        log_jacobian: float,
    ) -> None:
        super().__init__()
        self._call, self._inverse = decode, encode  # type: ignore[assignment, method-assign]
        self.model_shape, self.user_shape, self.log_jacobian = model_shape, user_shape, log_jacobian
        self.domain = constraints.independent(constraints.real, len(model_shape))
        self.codomain = constraints.independent(constraints.real, len(user_shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_full(x.shape[:1], -self.log_jacobian)

    def forward_shape(self, shape: tuple[int, ...]) -> torch.Size:
        return torch.Size((*shape[: len(shape) - len(self.model_shape)], *self.user_shape))
