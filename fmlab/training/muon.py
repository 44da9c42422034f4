"""Muon (Jordan et al., 2024): momentum whose singular values are all set to about 1.

torch.optim.Muon takes no convolution kernels and always works in bfloat16, which most CPUs emulate slowly.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from fmlab.runtime.graphs import run_independently

NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.7750, 2.0315), 5
ADAM_UPDATE_RMS = 0.2  # updates are scaled to Adam's usual size, so that one learning rate serves both


def _compute_iteration_matrix(gram: Tensor, iterations: int) -> Tensor:
    """The matrix that Newton-Schulz iterations would multiply X by, from X Xᵀ alone."""
    a, b, c = NEWTON_SCHULZ
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(0, 1, 2).add_(a)
    return factor if iterations == 1 else _compute_iteration_matrix(factor @ gram @ factor, iterations - 1) @ factor


def orthogonalise(matrices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """U Vᵀ, roughly, for each U S Vᵀ in a (B, rows, columns) stack. The iterations run in `dtype`, if given."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(dtype or x.dtype)
    # A kernel is nine times as wide as tall, so its small Gram matrix is far cheaper to iterate on. That squares the
    # rounding errors, which only full float32 survives.
    precise = x.is_cpu and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    at_once = ITERATIONS if precise and x.shape[2] >= 2 * x.shape[1] else 1
    for _ in range(ITERATIONS // at_once):
        x = _compute_iteration_matrix(x @ x.mT, at_once) @ x
    return x.to(matrices.dtype)


def _as_matrix(weight: Tensor) -> Tensor:
    # Channels last, the order in which kernels lie in memory.
    return weight.movedim(1, -1).flatten(1)


class Muon(torch.optim.Optimizer):
    """`lr` and `momentum` are scalar tensors, which the caller updates in place. Every weight needs a gradient."""

    def __init__(self, weights: Iterable[Tensor], lr: Tensor, momentum: Tensor, dtype: torch.dtype | None) -> None:
        super().__init__(weights, {})
        self.lr = lr
        self.momentum = momentum
        self.dtype = dtype
        self.weights_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight in self.param_groups[0]["params"]:
            self.weights_by_shape[weight.shape].append(weight)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        decay = 1 - self.momentum
        tasks = [partial(self._update_stack, weights, decay) for weights in self.weights_by_shape.values()]
        run_independently(tasks, self.lr.device)

    def _update_stack(self, weights: list[Tensor], decay: Tensor) -> None:
        outputs, inputs, *kernel = weights[0].shape
        gradients = torch.stack([_as_matrix(weight.grad) for weight in weights])  # type: ignore[arg-type]
        state = self.state[weights[0]]
        if not state:
            state["momentum"] = torch.zeros_like(gradients)
        state["momentum"].lerp_(gradients, decay)
        updates = orthogonalise(gradients.lerp_(state["momentum"], self.momentum), self.dtype)
        # Written back into the gradients' layout, which is the weights' own, so that one kernel adds them all.
        updates = torch.mul(updates, self.lr, out=gradients).reshape(-1, outputs, *kernel, inputs).movedim(-1, 2)
        torch._foreach_add_(weights, updates.unbind(), alpha=-ADAM_UPDATE_RMS * max(gradients.shape[1:]) ** 0.5)
