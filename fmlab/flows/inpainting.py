"""Conditions a trained field on known values, by moment matching (Rozet et al., 2024).

x1 given x_t is taken as Gaussian, with the predicted data D as mean and V = sigma² / alpha · dD/dx as covariance.
Given the known values o = A x1, its mean becomes

    D + V Aᵀ (A V Aᵀ)⁻¹ (o - A D)

which is exact for Gaussian data. Conjugate gradients solve the system, with one backward pass an iteration.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fmlab.codecs import Codec
from fmlab.paths import GaussianPath, broadcast_per_row
from fmlab.runtime.inference import Field
from fmlab.runtime.randomness import Purpose, derive_torch_seed
from fmlab.samplers.base import SolveOptions, Solver
from fmlab.samplers.solvers import Solution
from fmlab.samplers.stochastic import Step, solve_sde
from fmlab.samplers.straight import Straightened

MAX_ITERATIONS = 8
MAX_IMAGE_ITERATIONS = 3
MIN_SIGNAL = 1e-3  # alpha / sigma; below it dD/dx is lost in rounding, and x_t says nothing of x1
MIN_NOISE = 1e-5  # sigma / alpha
CANDIDATE_COUNT = 8
MIN_WEIGHTED_RATIO = 0.85  # the last steps are coarser: they choose no mode, and their weights would be noise
RIDGE = 1e-3  # relative to the variance of unit Gaussian data given x_t


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return broadcast_per_row((first * second).flatten(1).sum(1), first)


def _solve_conjugate_gradients(multiply: Callable[[Tensor], Tensor], target: Tensor, iteration_count: int) -> Tensor:
    """Per row. A learned covariance need not be positive, so a row stops at a direction of negative curvature."""
    solution, residual, direction = torch.zeros_like(target), target, target
    for _ in range(iteration_count):
        product = multiply(direction)
        curvature, size = _dot(direction, product), _dot(residual, residual)
        is_active = (curvature > 0) & (size > 1e-10 * _dot(target, target))
        step = torch.where(is_active, size / curvature, 0)
        solution = solution + step * direction
        residual = residual - step * product
        direction = torch.where(is_active, residual + _dot(residual, residual) / size * direction, 0)
    return solution


class ObservedField:
    """`field`, given `observed` in the coordinates of `units.to_axes`, with NaN for the unknown values."""

    def __init__(self, field: Field, path: GaussianPath, units: Codec, observed: Tensor) -> None:
        self.field = field
        self.path = path
        self.units = units
        self.is_known = observed.isfinite()
        self.values = observed.nan_to_num()
        limit = MAX_ITERATIONS if units.draws_points else MAX_IMAGE_ITERATIONS
        self.iteration_count = min(int(self.is_known.flatten(1).sum(1).max()), limit)
        self.shift = torch.zeros_like(observed)
        """What the last call added to D."""
        self.log_likelihood = _dot(self.shift, self.shift)
        """Of the known values at the last call, up to a term that late in t is the same for every x."""

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        path, to_axes = self.path, self.units.to_axes
        alpha, sigma = map(float, path.schedule(t))
        if alpha < MIN_SIGNAL * sigma or sigma < MIN_NOISE * alpha:
            self.shift = torch.zeros_like(x)
            return self.field(t, x)
        with torch.inference_mode(False), torch.enable_grad():
            x = x.detach().clone().requires_grad_()
            data = path.convert(self.field(t.clone(), x), "velocity", "data", t, x)
            predicted = to_axes(data)

        def multiply_covariance(weights: Tensor) -> Tensor:
            """V Aᵀ weights"""
            return sigma**2 / alpha * torch.autograd.grad(predicted, x, weights, retain_graph=True)[0]

        ridge = RIDGE * sigma**2 / (alpha**2 + sigma**2)
        residual = self.is_known * (self.values - predicted.detach())
        weights = _solve_conjugate_gradients(
            lambda direction: self.is_known * to_axes(multiply_covariance(direction)) + ridge * direction,
            residual,
            self.iteration_count,
        )
        self.shift = multiply_covariance(weights)
        self.log_likelihood = -_dot(residual, weights) / 2
        return path.convert(data.detach() + self.shift, "data", "velocity", t, x.detach())


class Resampling(Solver):
    """Several SDE solves of an `ObservedField`, of which one is drawn by its importance weight.

    Moment matching misjudges the weights of distant modes. The weight, which is the trajectory's probability without
    the shifts and times that of the known values, over its probability with them, corrects that.
    """

    is_stochastic = True

    def solve(self, straight: Straightened, x0: Tensor, options: SolveOptions) -> Solution:
        solutions, scores = [], []
        for index in range(CANDIDATE_COUNT):
            own_options = replace(options, seed=derive_torch_seed(options.seed, Purpose.SOLVER, index))
            solution, log_weight = self._solve_candidate(straight, x0, own_options)
            uniform = torch.special.ndtr(own_options.draw_noise(solution.nfe, log_weight[:, None])[:, 0])
            solutions.append(solution)
            scores.append(log_weight - (-uniform.log()).log())  # the largest is a draw in proportion to the weights
        chosen = torch.stack(scores).argmax(0).to(x0.device)
        x = torch.stack([solution.x for solution in solutions])[chosen, torch.arange(len(x0), device=x0.device)]
        return Solution(x, sum(solution.nfe for solution in solutions))

    @staticmethod
    def _solve_candidate(straight: Straightened, x0: Tensor, options: SolveOptions) -> tuple[Solution, Tensor]:
        field = straight.field
        assert isinstance(field, ObservedField)
        log_weight = torch.zeros_like(field.log_likelihood)
        previous_shift = torch.zeros_like(x0)
        is_complete = False

        def add_step_weight(step: Step) -> None:
            nonlocal log_weight, previous_shift, is_complete
            if is_complete:
                return
            is_complete = step.tau > 0.5 and step.ratio < MIN_WEIGHTED_RATIO
            offset = step.gain * field.shift.lerp(previous_shift, -step.extrapolation)
            term = field.log_likelihood if is_complete else -_dot(offset, step.noise.to(offset) + offset / 2)
            log_weight = log_weight + term
            previous_shift = field.shift

        solution = straight.run(partial(solve_sde, options=options, observe=add_step_weight), x0)
        return solution, log_weight.flatten().cpu().double()
