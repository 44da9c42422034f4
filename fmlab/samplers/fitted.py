"""A solver fitted to one flow. In straight coordinates, each state is a linear combination of all that came before:

    y_{i+1} = w_i0 y_0 + sum_{j <= i} w_ij v_j

The weights come from least squares against converged trajectories, and the times from a search; nothing is
backpropagated. Coarse shapes settle early and fine detail late, so images get weights per band of frequencies.
In pure noise the best guess at the data is its mean, so v_0 = mean - y_0 costs no evaluation.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from fmlab.codecs.spectrum import assign_frequency_bands, to_spectrum
from fmlab.files import compute_digest
from fmlab.paths import broadcast_per_row
from fmlab.samplers.base import SolveOptions, Solver
from fmlab.samplers.multistep import solve_multistep
from fmlab.samplers.solvers import CountedField, Solution, widen_to_float64
from fmlab.samplers.straight import Straightened

REFERENCE_NFE = 64
MAX_CALLS = 32  # beyond this the unfitted multistep solver is as good as the reference
PRIOR_VALUES = 3.0  # a band leans towards the weights of all bands together, as if by this many values
LASTING_SHARE = 0.3  # of a step's squared error; later evaluations undo the rest, but none follows the last step


@dataclass(frozen=True, repr=False)
class FittedSolver(Solver):
    times: list[float]
    """Where each step starts, then the end."""
    weights: Tensor
    """(step, band, term), with y_0 as term 0."""
    shape: tuple[int, ...]
    mean: Tensor | None = None
    """The data's. A conditional flow has none, since it depends on the condition, and evaluates v_0 instead."""

    @property
    def calls(self) -> int:
        return len(self.times) - 1 - (self.mean is not None)

    @property
    def fixed_calls(self) -> int:
        return self.calls

    def solve(self, straight: Straightened, x0: Tensor, options: SolveOptions) -> Solution:
        return straight.run(partial(self.run, trajectory=options.trajectory), x0)

    def __repr__(self) -> str:
        return f"fitted-{self.calls}-{compute_digest(self.weights.tolist())[:8]}"

    @torch.no_grad()
    def run(self, field: Straightened, y0: Tensor, *, trajectory: bool) -> Solution:
        span = field.span
        if y0.shape[1:] != self.shape or abs(span[0] - self.times[0]) + abs(span[1] - self.times[-1]) > 1e-9:
            raise ValueError(
                "This solver was fitted to a flow with another shape or path. Call fit_solver on this one."
            )
        counted, states = CountedField(field, y0, span, "the fitted solver", self.calls), [widen_to_float64(y0)]
        terms = [to_spectrum(states[0])]
        bands = assign_frequency_bands(self.shape).to(states[0].device)
        for step, weights in enumerate(self.weights.to(states[0].device)):
            terms.append(to_spectrum(_evaluate_velocity(counted, self.times, step, states[-1], self.mean)))
            states.append(_combine_terms(terms, weights, bands))
        return Solution.of(states, self.times, counted, trajectory)


def _evaluate_velocity(field: CountedField, times: list[float], step: int, y: Tensor, mean: Tensor | None) -> Tensor:
    return field(times[step], y) if step or mean is None else mean.to(y) - y


def _combine_terms(terms: list[Tensor], weights: Tensor, bands: Tensor) -> Tensor:
    per_value = weights[bands].to(terms[0].device)
    return to_spectrum(
        sum((per_value[..., j] * term for j, term in enumerate(terms)), torch.zeros_like(terms[0])), inverse=True
    )


def _compute_gram(terms: list[Tensor], bands: Tensor) -> Tensor:
    """Inner products of the terms within each band: (band, term, term)."""
    values = torch.stack(terms).cpu()
    within = (values[:, :, bands == band].flatten(1) for band in range(int(bands.max()) + 1))
    return torch.stack([rows @ rows.T for rows in within])


def _regress_bands(gram: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Per band, the weights that predict the last term from the others, and the squared error that is left."""
    scale = gram[:, -1, -1, None, None] + 1e-30
    pooled = (gram / scale * counts[:, None, None]).sum(0) / counts.sum()
    leaning = gram / scale + pooled * (PRIOR_VALUES / counts)[:, None, None]
    inputs = leaning[:, :-1, :-1]
    weights = torch.linalg.solve(
        inputs + torch.diag_embed(inputs.diagonal(0, 1, 2)) * 1e-10 + 1e-20 * torch.eye(inputs.shape[1]),
        leaning[:, :-1, -1],
    )
    residual = torch.cat([weights, -torch.ones_like(weights[:, :1])], dim=1)
    return weights, torch.einsum("bi,bij,bj->b", residual, gram, residual).clamp(min=0)


def _fit_step_weights(terms: list[Tensor], target: Tensor, bands: Tensor, counts: Tensor) -> Tensor:
    """Fitted twice: a trajectory that has strayed towards another sample would otherwise outweigh all the rest."""
    first = _regress_bands(_compute_gram([*terms, target], bands), counts)[0]
    errors = (to_spectrum(_combine_terms(terms, first, bands)) - target).reshape(len(target), -1).norm(dim=1)
    trust = broadcast_per_row((errors + 0.1 * errors.median() + 1e-30).rsqrt(), target)
    return _regress_bands(_compute_gram([trust * term for term in [*terms, target]], bands), counts)[0]


def _search_nodes(
    states: list[Tensor], velocities: list[Tensor], bands: Tensor, counts: Tensor, steps: int
) -> list[int]:
    """Which reference times to evaluate at, judged on the reference alone, so the search calls no network.

    A step's cost is its least-squares error, weighted by how much its band's amplitude grows from there to the end.
    """
    gram, last = _compute_gram([*states, *velocities], bands), len(states) - 1
    growth = (gram[:, last, last, None] / (gram.diagonal(0, 1, 2)[:, : last + 1] + 1e-30)).sqrt()
    growth[:, :last] *= LASTING_SHARE

    def cost(nodes: list[int]) -> float:
        total = 0.0
        for step, target in enumerate(nodes[1:]):
            terms = torch.tensor([0, *(last + 1 + node for node in nodes[: step + 1]), target])
            total += float((_regress_bands(gram[:, terms][:, :, terms], counts)[1] * growth[:, target]).sum())
        return total

    nodes = [round(last * step / steps) for step in range(steps + 1)]
    while True:
        moves = [
            [node + shift * (first <= index <= (first if alone else steps - 1)) for index, node in enumerate(nodes)]
            for first in range(1, steps)
            for shift in (-1, 1)
            for alone in (True, False)
        ]
        best = min([nodes, *(move for move in moves if all(a < b for a, b in pairwise(move)))], key=cost)
        if best == nodes:
            return nodes
        nodes = best


@dataclass(frozen=True)
class SolverFitter:
    """Fits solvers to the trajectories from `y0`. Solving those is most of the work, and serves every budget."""

    field: Straightened
    y0: Tensor
    conditional: bool

    @cached_property
    def _reference(self) -> tuple[Tensor, Tensor, Tensor]:
        """Times, states and velocities, kept off the GPU."""
        velocities: list[Tensor] = []
        solution = solve_multistep(
            self.field, self.y0, nfe=REFERENCE_NFE, trajectory=True, observe=lambda v: velocities.append(v.to(self.y0))
        )
        assert solution.times is not None and solution.trajectory is not None
        return solution.times, solution.trajectory.cpu(), torch.stack(velocities).cpu()

    @torch.no_grad()
    def fit(self, calls: int) -> FittedSolver:
        if calls > MAX_CALLS:
            raise ValueError(f"Solvers are fitted for up to {MAX_CALLS} calls; beyond that, use the default solver.")
        y0, (grid, *history) = self.y0, self._reference
        states, velocities = ([to_spectrum(widen_to_float64(x.to(y0))) for x in series] for series in history)
        bands = assign_frequency_bands(y0.shape[1:])
        counts = bands.flatten().bincount().double() * len(y0)
        mean, steps = None, calls
        if not self.conditional:
            mean, steps = to_spectrum((velocities[0] + states[0]).mean(0, keepdim=True), inverse=True), calls + 1
            velocities[0] = to_spectrum(mean) - states[0]
        nodes = _search_nodes(states, velocities, bands, counts, steps)
        times = grid[nodes].tolist()

        # Each step is fitted on the states that the solver itself reaches, so it also learns to undo earlier errors.
        counted = CountedField(self.field, y0, self.field.span, "the fitted solver", calls)
        y, terms = widen_to_float64(y0), [states[0]]
        weights = torch.zeros(steps, len(counts), steps + 1, dtype=torch.float64)
        for step in range(steps):
            terms.append(to_spectrum(_evaluate_velocity(counted, times, step, y, mean)))
            weights[step, :, : step + 2] = _fit_step_weights(terms, states[nodes[step + 1]], bands, counts)
            y = _combine_terms(terms, weights[step], bands)
        return FittedSolver(times, weights, tuple(y0.shape[1:]), None if mean is None else mean.cpu())
