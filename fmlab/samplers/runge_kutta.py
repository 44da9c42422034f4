"""Explicit Runge-Kutta methods. Times are Python floats, so the host never reads the device to learn one."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

type Derivative = Callable[[float, Tensor], Tensor]
type Norm = Callable[[Tensor], Tensor]


class StepSizeError(Exception):
    """An adaptive step size underflowed, or its error estimate is not finite."""


class Tableau(NamedTuple):
    rows: Sequence[Sequence[float]]
    """For each stage after the first, the weights of the earlier stages. A row's sum is its stage's time."""
    weights: Sequence[float]


FIXED_STEP = {
    "euler": Tableau([], [1]),
    "midpoint": Tableau([[1 / 2]], [0, 1]),
    "heun": Tableau([[1]], [1 / 2, 1 / 2]),
    "rk4": Tableau([[1 / 3], [-1 / 3, 1], [1, -1, 1]], [1 / 8, 3 / 8, 3 / 8, 1 / 8]),  # Kutta's 3/8 rule
}
SHAMPINE_ERROR_SCALE = 2 / 3  # torchdiffeq, which the paper used, scales Dormand and Prince's estimate by this
FIRST_STEP_SHARE = 1 / 20


def add_weighted(base: Tensor | None, weights: Sequence[float], terms: Sequence[Tensor]) -> Tensor:
    """base + Σ weight · term, as a new tensor."""
    total = weights[0] * terms[0] if base is None else base.add(terms[0], alpha=weights[0])
    for weight, term in zip(weights[1:], terms[1:], strict=True):
        if weight:
            total.add_(term, alpha=weight)
    return total


def _take_step(
    derivative: Derivative, tableau: Tableau, t: float, step: float, y: Tensor, slope: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The state at t + step and each stage's slope, given the `slope` at (t, y)."""
    slopes = [slope]
    for row in tableau.rows:
        slopes.append(derivative(t + step * sum(row), add_weighted(y, [step * weight for weight in row], slopes)))
    return add_weighted(y, [step * weight for weight in tableau.weights], slopes), slopes


def iterate_fixed_steps(derivative: Derivative, tableau: Tableau, y: Tensor, times: list[float]) -> Iterator[Tensor]:
    """The state at each of `times` after the first."""
    for start, end in pairwise(times):
        y, _ = _take_step(derivative, tableau, start, end - start, y, derivative(start, y))
        yield y


def iterate_dopri5(
    derivative: Derivative, y: Tensor, times: list[float], tolerance: float, norm: Norm
) -> Iterator[Tensor]:
    """The state at each of `times` after the first, under torchdiffeq's step control: one device read a step."""
    from scipy.integrate import RK45  # for its coefficients; the import would slow `import fmlab`

    tableau = Tableau([row[:index].tolist() for index, row in enumerate(RK45.A) if index], RK45.B.tolist())
    t, end, pending = times[0], times[-1], times[1:]
    step = FIRST_STEP_SHARE * (end - t)
    slope = derivative(t, y)
    while pending:
        next_t = end if abs(step) >= abs(end - t) else t + step
        step = next_t - t
        next_y, slopes = _take_step(derivative, tableau, t, step, y, slope)
        slopes.append(derivative(next_t, next_y))
        error = add_weighted(None, (SHAMPINE_ERROR_SCALE * step * RK45.E).tolist(), slopes)
        ratio = float(norm(error / (tolerance + tolerance * torch.maximum(y.abs(), next_y.abs()))))
        if not step or not math.isfinite(ratio):
            raise StepSizeError
        if ratio <= 1:
            while pending and (share := (pending[0] - t) / step) <= 1:
                pending.pop(0)
                yield (
                    add_weighted(y, (step * RK45.P @ share ** np.arange(1, 5)).tolist(), slopes)
                    if share < 1
                    else next_y
                )
            t, y, slope = next_t, next_y, slopes[-1]
        step *= min(10, max(0.9 * max(ratio, 1e-30) ** -0.2, 1 if ratio < 1 else 0.2))
