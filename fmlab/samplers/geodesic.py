"""Solvers whose states stay on a manifold. Their field is tangent to it, and constant along its normals."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fmlab.manifolds import Manifold
from fmlab.objectives.geodesic import LogarithmicTime
from fmlab.runtime.inference import Field
from fmlab.samplers.adams import Node, integrate_polynomial
from fmlab.samplers.base import SolveOptions, Solver
from fmlab.samplers.runge_kutta import FIXED_STEP, Derivative, iterate_fixed_steps
from fmlab.samplers.solvers import CountedField, Solution, count_steps, solve, widen_to_float64
from fmlab.samplers.straight import Straightened

GRID_OFFSET = 0.1


@dataclass(frozen=True)
class RungeKuttaStep(Solver):
    """One of the fixed-step methods as a `step`, so that `Projected` can wrap it."""

    method: str

    @property
    def evaluations_per_step(self) -> int:  # type: ignore[override]
        return len(FIXED_STEP[self.method].weights)

    def step(self, field: Derivative, t: float, next_t: float, x: Tensor) -> Tensor:
        return next(iterate_fixed_steps(field, FIXED_STEP[self.method], x, [t, next_t]))


class Projected(Solver):
    """Each step of `solver`, followed by a projection to the manifold."""

    def __init__(self, solver: Solver, manifold: Manifold) -> None:
        self.solver = solver
        self.manifold = manifold
        self.evaluations_per_step = solver.evaluations_per_step

    def step(self, field: Derivative, t: float, next_t: float, x: Tensor) -> Tensor:
        return self.manifold.project(self.solver.step(field, t, next_t, x))


@dataclass(frozen=True)
class GeodesicMultistep(Solver):
    """Second-order Adams-Bashforth steps along geodesics, on a grid that is finer near t = 1."""

    manifold: Manifold

    @torch.no_grad()
    def solve(self, straight: Straightened, x0: Tensor, options: SolveOptions) -> Solution:
        step_count = count_steps(options.calls, 1, "multistep")
        time = LogarithmicTime(GRID_OFFSET)
        start, end = map(time.compute_u, straight.t_span)
        grid = np.linspace(start, end, step_count + 1)
        times = np.clip(1 - time.compute_remaining_time(grid), *straight.t_span).tolist()
        field = CountedField(straight.field, x0, straight.t_span, "multistep", step_count)
        states = deque([widen_to_float64(x0)], maxlen=None if options.trajectory else 1)
        velocities: deque[Node] = deque(maxlen=2)
        for t, next_t in pairwise(times):
            x = states[-1]
            velocities.append((t, field(t, x)))
            displacement = integrate_polynomial(velocities, t, next_t, torch.positive)
            states.append(self.manifold.follow_geodesic(x, self.manifold.project_tangent(x, displacement))[0])
        return Solution.of(states, times, field, options.trajectory)


@dataclass(frozen=True)
class LogarithmicDopri5(Solver):
    """dopri5 in the logarithmic time of training, in which the field changes at an even rate."""

    time: LogarithmicTime

    evaluations_per_step = None

    def solve(self, straight: Straightened, x0: Tensor, options: SolveOptions) -> Solution:
        return self.solve_field(straight.field, x0, straight.t_span, options)

    def solve_field(self, field: Field, x: Tensor, t_span: tuple[float, float], options: SolveOptions) -> Solution:
        """Carry x across `t_span`, in either direction."""

        def convert_to_t(u: Tensor) -> Tensor:
            return (1 - self.time.compute_remaining_time(u)).clamp(min(t_span), max(t_span))

        solution = solve(
            lambda u, x: self.time.compute_rate(float(u)) * field(convert_to_t(u), x),
            x,
            solver="dopri5",
            t_span=(self.time.compute_u(t_span[0]), self.time.compute_u(t_span[1])),
            tolerance=options.tolerance,
            norm=options.norm,
            trajectory=options.trajectory,
        )
        return solution if solution.times is None else replace(solution, times=convert_to_t(solution.times))
