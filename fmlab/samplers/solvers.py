"""Solve dx/dt = field(t, x), counting the evaluations (NFE)."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Integral

import numpy as np
import torch
from torch import Tensor, nn

from fmlab.objectives.methods import Field
from fmlab.paths import expand_time
from fmlab.runtime.modules import call_in_eval_mode
from fmlab.runtime.policy import FLOAT32_TOLERANCE
from fmlab.samplers.runge_kutta import FIXED_STEP, Norm, StepSizeError, iterate_dopri5, iterate_fixed_steps

TOLERANCE = FLOAT32_TOLERANCE
MAX_ADAPTIVE_NFE = 10_000
MAX_BUDGET_NFE = 100_000
ADAPTIVE_FRAMES = 51


@dataclass(frozen=True)
class Solution:
    x: Tensor
    nfe: int
    times: Tensor | None = None
    trajectory: Tensor | None = None
    """The state at each of `times`: (len(times), *x.shape)."""

    @staticmethod
    def of(
        states: Sequence[Tensor] | Tensor, times: list[float], field: "CountedField", trajectory: bool
    ) -> "Solution":
        field.check_finite()
        end = states[-1].to(field.like, copy=True)  # a view would keep the other states alive
        if not trajectory:
            return Solution(end, field.calls)
        stacked = states if isinstance(states, Tensor) else torch.stack(list(states))
        return Solution(end, field.calls, torch.tensor(times, dtype=torch.float64), stacked.to(end))


class SolverError(ArithmeticError):
    """The field is not finite, or is too rough for the tolerance."""


def compute_worst_sample_norm(error: Tensor) -> Tensor:
    """The error norm under which the tolerance holds for every sample."""
    return error.reshape(len(error), -1).square().mean(1).max().sqrt()


def compute_batch_norm(error: Tensor) -> Tensor:
    """The paper's error norm: one mean over the batch."""
    return error.square().mean().sqrt()


def as_field(field: Field) -> Field:
    """Times are float64 scalars. A torch module gets them in x's dtype and device instead, as its layers need."""
    if isinstance(field, nn.Module):
        return lambda t, x, **given: call_in_eval_mode(field, expand_time(t, x, t.shape), x, **given)
    return field


def widen_to_float64(x: Tensor) -> Tensor:
    """The float64 state of a solve. Apple's GPUs lack that type, so there the state stays on the CPU."""
    return (x.cpu() if x.is_mps else x).double()


class CountedField:
    """Stands between a solver's float64 state and a field: counts calls, keeps them inside the span, names faults."""

    def __init__(self, field: Field, like: Tensor, t_span: tuple[float, float], solver: str, limit: int) -> None:
        self.field, self.like, self.solver, self.limit = as_field(field), like, solver, limit
        self.low, self.high = sorted(t_span)
        self.calls, self.time = 0, t_span[0]
        self._unchecked: list[tuple[float, Tensor]] = []

    def __call__(self, t: Tensor | float, state: Tensor) -> Tensor:
        self.time = time = min(max(float(t), self.low), self.high)  # t0 + dt can overshoot by a rounding error
        self.calls += 1
        if self.calls > self.limit:
            raise SolverError(
                f"{self.solver} was still at t = {time:.6g} after {self.limit:,} evaluations: the field is too "
                "rough for this tolerance. Loosen it, or give an NFE budget."
            )
        velocity = self.field(torch.tensor(time, dtype=torch.float64), state.to(self.like))
        if velocity.shape != state.shape:
            raise ValueError(f"The field gave shape {tuple(velocity.shape)} for x of shape {tuple(state.shape)}.")
        velocity = widen_to_float64(velocity)
        self._unchecked.append((time, velocity.sum()))
        if velocity.is_cpu:  # a GPU is read only when the solver must wait for it anyway
            self.check_finite()
        return velocity

    def check_finite(self) -> None:
        """Raise for the first evaluation since the last check that was not finite."""
        unchecked, self._unchecked = self._unchecked, []
        totals = torch.stack([total for _, total in unchecked]).tolist() if unchecked else []
        for (time, _), total in zip(unchecked, totals, strict=True):
            if not math.isfinite(total):
                raise SolverError(f"The field is not finite at t = {time:.6g}, where {self.solver} evaluated it.")

    def make_divergence_error(self) -> SolverError:
        """For an adaptive solver that cannot continue."""
        self.check_finite()
        return SolverError(f"The step size of {self.solver} underflowed at t = {self.time:.6g}: the field diverges.")


def check_tolerance(tolerance: float) -> float:
    if not tolerance > 0:
        raise ValueError(f"tolerance must be positive, not {tolerance}.")
    return float(tolerance)


def count_steps(nfe: int | None, cost: int, solver: str) -> int:
    """How many steps of `cost` evaluations use exactly the budget."""
    if not isinstance(nfe, Integral) or nfe < 1:
        raise ValueError(f"{solver} needs nfe, a whole number of evaluations from {cost} up; got {nfe!r}.")
    if nfe > MAX_BUDGET_NFE:
        raise ValueError(f"nfe={nfe:,} exceeds the limit of {MAX_BUDGET_NFE:,}. Omit nfe for a converged solve.")
    if nfe % cost:
        nearest = " or ".join(str(n) for n in (nfe - nfe % cost, nfe - nfe % cost + cost) if n)
        raise ValueError(f"{solver} takes {cost} evaluations a step, so it cannot use nfe={nfe}; try {nearest}.")
    return int(nfe) // cost


@torch.no_grad()
def solve(
    field: Field,
    x0: Tensor,
    *,
    solver: str,
    nfe: int | None = None,
    t_span: tuple[float, float] = (0.0, 1.0),
    tolerance: float = TOLERANCE,
    norm: Norm = compute_worst_sample_norm,
    trajectory: bool = False,
) -> Solution:
    """Carry the batch `x0` from t_span[0] to t_span[1], in either direction.

    "euler", "midpoint", "heun" and "rk4" use exactly `nfe` evaluations on an even grid. "dopri5" adapts its steps
    to `tolerance`, absolute and relative. The field sees x in x0's dtype, or float32 if that is narrower.

    Args:
        field: `(t, x) -> velocity`, with a scalar t and x of shape (N, ...).
        solver: One of those five names.
        norm: Reduces dopri5's scaled error to one number. By default it is the worst sample's RMS.
        trajectory: Also return `.times` and `.trajectory`, of shape (times, N, ...).
    """
    x0 = x0.to(torch.promote_types(x0.dtype, torch.float32))
    state = widen_to_float64(x0)
    if solver == "dopri5":
        if nfe is not None:
            raise ValueError("dopri5 chooses its own number of evaluations: give it a tolerance, not nfe.")
        times = np.linspace(*t_span, ADAPTIVE_FRAMES if trajectory else 2).tolist()
        counted = CountedField(field, x0, t_span, solver, MAX_ADAPTIVE_NFE)
        later_states = iterate_dopri5(counted, state, times, check_tolerance(tolerance), norm)
    elif solver in FIXED_STEP:
        cost = len(FIXED_STEP[solver].weights)
        step_count = count_steps(nfe, cost, solver)
        times = np.linspace(*t_span, step_count + 1).tolist()
        counted = CountedField(field, x0, t_span, solver, step_count * cost)
        later_states = iterate_fixed_steps(counted, FIXED_STEP[solver], state, times)
    else:
        raise ValueError(f"Unknown solver {solver!r}; choose from {', '.join(FIXED_STEP)}, dopri5.")
    try:
        states = deque(chain([state], later_states), maxlen=None if trajectory else 1)
    except StepSizeError:
        raise counted.make_divergence_error() from None
    return Solution.of(states, times, counted, trajectory)
