"""Sampling and scoring under `TableObjective`. In each stage, states follow the chain rule and numbers the ODE."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fmlab.codecs.typed_columns import MixedColumns
from fmlab.flows.dynamics import LikelihoodOptions
from fmlab.flows.tables import TableDynamics
from fmlab.objectives.cells import Cells
from fmlab.paths import as_time
from fmlab.runtime.inference import Field
from fmlab.runtime.policy import Task
from fmlab.samplers.base import Solver
from fmlab.samplers.plans import Plan
from fmlab.samplers.solvers import Solution

UNSEEN_COUNT = 1e-3  # an unseen category scores as if this many training rows had it


@dataclass(frozen=True)
class MixedDynamics(TableDynamics):
    """NFE counts the evaluations for numbers. A state costs one evaluation of a smaller network."""

    units: MixedColumns

    def choose_plan(
        self, solver: str | Solver | None, nfe: int | None, tolerance: float, cost: int, has_observed: bool = False
    ) -> Plan:
        return super().choose_plan(solver, nfe, tolerance, cost)  # the network itself takes the observed cells

    def choose_task(self, plan: Plan, has_observed: bool) -> Task:
        return plan.task

    def _iterate_stages(self, cells: Cells) -> Iterator[tuple[Tensor, Tensor]]:
        """Masks of the numbers, (D,), and of the states, (K,), in each stage."""
        for is_in_stage in (~cells.is_late, cells.is_late):
            yield is_in_stage[: cells.number_count], is_in_stage[cells.number_count :]

    def _split_budget(self, plan: Plan) -> list[Plan]:
        """A plan for each stage. If both have numbers, they share the steps, with at least one each."""
        has_two_solves = len({column.has_missing for column in self.units.warped}) == 2
        if not (has_two_solves and plan.calls) or plan.solver.fixed_calls:
            return [plan, plan]
        step_cost = plan.solver.evaluations_per_step or 1
        step_count = plan.calls // step_cost
        first_count = (step_count + 1) // 2
        second_count = first_count if plan.trajectory else max(1, step_count - first_count)  # frames must align
        return [replace(plan, calls=step_cost * count) for count in (first_count, second_count)]

    def _compute_cdf(self, field: Field, cells: Cells, numbers: Tensor, states: Tensor, position: int) -> Tensor:
        output = field(as_time(0.0), numbers, states=states, position=cells.column_indices.new_full((1,), position))
        return cells.compute_log_probs(position, cells.split_logits(output)[position]).exp().cumsum(1)

    def _draw_states(
        self, field: Field, cells: Cells, x0: Tensor, numbers: Tensor, states: Tensor, is_in_stage: Tensor
    ) -> Tensor:
        """`states` with the stage's unknown ones drawn by the inverse CDF, at the normal CDF of their x0."""
        states = states.clone()
        uniform = torch.special.ndtr(x0[:, cells.number_count :])
        for position in (is_in_stage & states.isnan().any(0)).nonzero()[:, 0].tolist():
            cdf = self._compute_cdf(field, cells, numbers, states, position)
            drawn = (cdf[:, :-1] < uniform[:, position, None] * cdf[:, -1:]).sum(1)
            states[:, position] = torch.where(states[:, position].isnan(), drawn, states[:, position])
        return states

    @torch.no_grad()
    def transport(self, field: Field, x0: Tensor, plan: Plan, observed: Tensor | None) -> Solution:
        cells = Cells(self.units, x0)
        count = cells.number_count
        numbers, states = cells.split(torch.full_like(x0, torch.nan) if observed is None else observed)
        solves = []
        for (has_number, has_state), stage_plan in zip(
            self._iterate_stages(cells), self._split_budget(plan), strict=True
        ):
            states = self._draw_states(field, cells, x0, numbers, states, has_state)
            is_active = has_number & numbers.isnan() & cells.find_continuous(states)
            if is_active.any():
                velocity = partial(field, given=numbers, states=states, is_active=is_active)
                solution = super().transport(velocity, x0[:, :count], stage_plan, None)
                numbers = torch.where(is_active, solution.x, numbers)
                solves.append((is_active, solution))
        x1 = cells.join(numbers.nan_to_num(), states)
        nfe = sum(solution.nfe for _, solution in solves)
        return Solution(x1, nfe, *self._build_trajectory(x0, x1, solves) if plan.trajectory else ())

    def _build_trajectory(self, x0: Tensor, x1: Tensor, solves: list[tuple[Tensor, Solution]]) -> tuple[Tensor, Tensor]:
        """The stages are shown as simultaneous, and whatever no ODE moves follows its conditional path."""
        grids = [solution.times for _, solution in solves if solution.times is not None]
        times = grids[0] if grids else torch.tensor(self.t_span, dtype=torch.float64)
        trajectory = torch.stack([self.path.interpolate(t, x0, x1) for t in times])
        for is_active, solution in solves:
            numbers = trajectory[..., : is_active.shape[1]]
            numbers.copy_(torch.where(is_active, solution.trajectory, numbers))  # type: ignore[arg-type]
        return times, trajectory

    @torch.no_grad()
    def select_ode(self, field: Field, x0: Tensor) -> tuple[Field, Tensor]:
        """That of the first stage with numbers."""
        cells = Cells(self.units, x0)
        numbers, states = cells.split(torch.full_like(x0, torch.nan))
        for has_number, has_state in self._iterate_stages(cells):
            states = self._draw_states(field, cells, x0, numbers, states, has_state)
            if (is_active := has_number & cells.find_continuous(states)).any():
                return partial(field, given=numbers, states=states, is_active=is_active), x0[:, : cells.number_count]
        raise ValueError("Every column of this table is discrete, so it has no ODE to fit a solver to.")

    def _iterate_known_stages(self, cells: Cells, x1: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """For each stage: the earlier numbers, the states up to its own, and masks of its own numbers and states."""
        numbers, states = cells.split(x1)
        has_earlier_number = has_earlier_state = torch.tensor(False, device=x1.device)
        for has_number, has_state in self._iterate_stages(cells):
            given = numbers.masked_fill(~has_earlier_number, torch.nan)
            known_states = states.masked_fill(~(has_earlier_state | has_state), torch.nan)
            yield given, known_states, has_number & numbers.isfinite(), has_state & states.isfinite()
            has_earlier_number, has_earlier_state = has_number, has_state

    @torch.no_grad()
    def invert(self, field: Field, x1: Tensor, plan: Plan) -> Tensor:
        """A state's noise is the middle of its interval of the CDF."""
        cells = Cells(self.units, x1)
        count = cells.number_count
        if cells.find_unseen(x1).any():
            raise ValueError("invert needs rows whose categories were all seen in training.")
        x0 = torch.zeros_like(x1)
        for given, states, is_active, is_target in self._iterate_known_stages(cells, x1):
            if is_active.any():
                noise = super().invert(
                    partial(field, given=given, states=states, is_active=is_active), x1[:, :count], plan
                )
                x0[:, :count] += is_active * noise
            states = states.clone()
            for position in reversed(is_target[0].nonzero()[:, 0].tolist()):
                index = states[:, position, None].long()
                states[:, position] = torch.nan
                cdf = torch.nn.functional.pad(self._compute_cdf(field, cells, given, states, position), (1, 0))
                middle = cdf.gather(1, torch.cat([index, index + 1], dim=1)).mean(1) / cdf[:, -1]
                x0[:, count + position] = torch.special.ndtri(middle.clamp(1e-30, 1 - 1e-7))
        return x0

    def find_scorable_rows(self, packed: np.ndarray) -> np.ndarray:
        """A row with missing cells gets the marginal density of the others."""
        return ~np.isnan(packed).all(1)

    @torch.no_grad()
    def _compute_possible_log_prob(
        self, field: Field, packed: Tensor, u: Tensor | float, options: LikelihoodOptions
    ) -> tuple[Tensor, float]:
        x1 = self.units.encode(packed, u).to(options.device, options.dtype)
        cells = Cells(self.units, x1)
        count = cells.number_count
        unseen_log_probs = [math.log(UNSEEN_COUNT / sum(column.counts)) for column in self.units.discrete]
        log_prob = cells.find_unseen(x1).cpu().double() @ torch.tensor(unseen_log_probs, dtype=torch.float64)
        log_jacobians = self.units.compute_column_log_jacobians(x1[:, :count].nan_to_num().cpu().double())
        nfe = 0
        for given, states, is_active, is_target in self._iterate_known_stages(cells, x1):
            if is_target.any():
                output = field(as_time(0.0), given, states=states, is_given=~is_target)
                log_prob += (cells.compute_state_log_probs(output, states) * is_target).sum(1).cpu()
            if is_active.any():
                velocity = partial(field, given=given, states=states, is_active=is_active)
                x0, change, calls = self.solve_on_grid(velocity, x1[:, :count].nan_to_num(), is_active, options)
                log_prob += change + (is_active.cpu() * (log_jacobians - (x0**2 + math.log(2 * math.pi)) / 2)).sum(1)
                nfe += calls
        return log_prob, nfe

    def transport_with_log_prob(
        self, field: Field, x0: Tensor, plan: Plan, options: LikelihoodOptions
    ) -> tuple[Solution, Tensor]:
        """In the user's units, and from a second solve, since a rounded sample is not where the first one ended."""
        solution = self.transport(field, x0, plan, None)
        packed = torch.from_numpy(self.units.pack(self.units.decode(solution.x)))
        log_prob, nfe = self.compute_log_prob(field, packed, options)
        return replace(solution, nfe=solution.nfe + int(nfe)), log_prob
