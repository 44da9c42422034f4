"""The built-in solvers by name, and a user's choice of solver and budget, validated before any work."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from fmlab.runtime.policy import Task
from fmlab.samplers.base import SolveOptions, Solver
from fmlab.samplers.multistep import Multistep
from fmlab.samplers.runge_kutta import FIXED_STEP
from fmlab.samplers.solvers import TOLERANCE, Solution, count_steps, solve
from fmlab.samplers.stochastic import Stochastic
from fmlab.samplers.straight import Straightened


class RungeKutta(Solver):
    """One of `solve`'s methods, in the path's own time or in straight coordinates."""

    def __init__(self, method: str, *, straightens: bool = False) -> None:
        self.method = method
        self.straightens = straightens
        self.evaluations_per_step = len(FIXED_STEP[method].weights) if method in FIXED_STEP else None

    def solve(self, straight: Straightened, x0: Tensor, options: SolveOptions) -> Solution:
        run = partial(
            solve,
            solver=self.method,
            nfe=options.calls,
            tolerance=options.tolerance,
            norm=options.norm,
            trajectory=options.trajectory,
        )
        if self.straightens:
            return straight.run(partial(run, t_span=straight.span), x0)
        return run(straight.field, x0, t_span=straight.t_span)


SOLVERS: dict[str, Solver] = {
    "multistep": Multistep(),
    **{name: RungeKutta(name) for name in FIXED_STEP},
    "sde": Stochastic(),
    "adaptive": RungeKutta("dopri5", straightens=True),
    "dopri5": RungeKutta("dopri5"),
}


def _get_solver(solver: str | Solver, solvers: Mapping[str, Solver]) -> Solver:
    if isinstance(solver, Solver):
        return solver
    if solver not in solvers:
        raise ValueError(f"Unknown solver {solver!r}; choose from {', '.join(solvers)}, or pass a Solver.")
    return solvers[solver]


@dataclass(frozen=True)
class Plan(SolveOptions):
    solver: Solver
    precise: bool = False
    """Keep the network in IEEE float32, whatever the policy would choose."""

    @staticmethod
    def choose(
        name: str | Solver,
        nfe: int | None,
        tolerance: float = TOLERANCE,
        cost: int = 1,
        solvers: Mapping[str, Solver] = SOLVERS,
    ) -> "Plan":
        """`cost` is the network evaluations in one call of the field: 2 under guidance."""
        solver = _get_solver(name, solvers)
        if solver.fixed_calls:
            if nfe not in (None, solver.fixed_calls * cost):
                raise ValueError(f"This solver was fitted for nfe={solver.fixed_calls * cost}, not {nfe}.")
            return Plan(solver, calls=solver.fixed_calls)
        if solver.evaluations_per_step is None:
            if nfe is not None:
                raise ValueError(f"{name} chooses its own number of evaluations: give it a tolerance, not nfe.")
            return Plan(solver, tolerance=tolerance)
        description = f"{name}{'' if cost == 1 else ' with guidance'}"
        step_count = count_steps(nfe, solver.evaluations_per_step * cost, description)
        return Plan(solver, calls=step_count * solver.evaluations_per_step)

    @property
    def task(self) -> Task:
        return Task.REFERENCE if self.precise else Task.BUDGET_SOLVE if self.calls else Task.CONVERGED_SOLVE

    def run(self, straight: Straightened, x: Tensor) -> Solution:
        return self.solver.solve(straight, x, self)
