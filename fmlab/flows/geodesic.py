"""Flows on a sphere or a torus: an ODE from the uniform distribution, whose density is

log p(x1) = -log(volume) - ∫ div v(t, x_t) dt
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fmlab.flows.dynamics import Dynamics, LikelihoodOptions
from fmlab.manifolds import Manifold
from fmlab.objectives.geodesic import LogarithmicTime
from fmlab.paths import OTPath
from fmlab.runtime.inference import Field
from fmlab.samplers.base import SolveOptions, Solver
from fmlab.samplers.geodesic import GeodesicMultistep, LogarithmicDopri5, Projected, RungeKuttaStep
from fmlab.samplers.likelihood import compute_divergence
from fmlab.samplers.plans import SOLVERS, Plan
from fmlab.samplers.runge_kutta import FIXED_STEP
from fmlab.samplers.solvers import Solution
from fmlab.samplers.straight import Straightened

LINEAR_PATH = OTPath(0.0)  # its straight coordinates are the identity


@dataclass(frozen=True)
class GeodesicDynamics(Dynamics):
    """For a field from `GeodesicObjective.field`."""

    manifold: Manifold
    time: LogarithmicTime

    @cached_property
    def solvers(self) -> Mapping[str, Solver]:  # type: ignore[override]
        return {
            "multistep": GeodesicMultistep(self.manifold),
            **{name: RungeKuttaStep(name) for name in FIXED_STEP},
            "adaptive": LogarithmicDopri5(self.time),
            "dopri5": SOLVERS["dopri5"],
        }

    def choose_plan(
        self, solver: str | Solver | None, nfe: int | None, tolerance: float, cost: int, has_observed: bool = False
    ) -> Plan:
        plan = super().choose_plan(solver, nfe, tolerance, cost)
        if plan.solver.is_stochastic or plan.solver.fixed_calls:
            raise ValueError(f"{type(plan.solver).__name__} assumes Gaussian noise, so it cannot solve on a manifold.")
        return plan

    def transport(self, field: Field, x0: Tensor, plan: Plan, observed: Tensor | None) -> Solution:
        if type(plan.solver).solve is Solver.solve:  # it defines only `step`
            plan = replace(plan, solver=Projected(plan.solver, self.manifold))
        solution = plan.run(Straightened(field, LINEAR_PATH, self.t_span), self.manifold.convert_noise(x0))
        trajectory = None if solution.trajectory is None else self.manifold.project(solution.trajectory)
        return replace(solution, x=self.manifold.project(solution.x), trajectory=trajectory)

    def compute_log_prob(self, field: Field, packed: Tensor, options: LikelihoodOptions) -> tuple[Tensor, float]:
        probe = options.draw_probe(self.units.shape)

        def evaluate_padded(t: Tensor, padded: Tensor) -> Tensor:
            velocity, divergence = compute_divergence(field, t, padded[:, :-1], probe)
            return torch.cat([velocity, divergence[:, None]], dim=1)

        start = F.pad(packed.to(options.dtype).to(options.device), (0, 1))
        solve_options = SolveOptions(tolerance=options.tolerance)
        solution = LogarithmicDopri5(self.time).solve_field(evaluate_padded, start, self.t_span[::-1], solve_options)
        change = solution.x[:, -1].cpu().double()
        return change - self.manifold.compute_log_volume(packed.shape[1]), solution.nfe
