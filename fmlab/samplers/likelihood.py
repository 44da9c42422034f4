"""The density of a flow, by the instantaneous change of variables:

log p(x1) = log N(x0) - ∫ div v(t, x_t) dt,    along the trajectory from x1 back to x0

Each scale of the data is undone while the noise is about that large. So the solve runs in straight coordinates and
steps in the *level*, log(noise / data), in which the integrand is smooth: few evaluations are needed.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmlab.objectives.methods import Field
from fmlab.samplers.adams import Node, integrate_polynomial
from fmlab.samplers.solvers import (
    MAX_ADAPTIVE_NFE,
    CountedField,
    check_tolerance,
    compute_worst_sample_norm,
    widen_to_float64,
)
from fmlab.samplers.straight import Straightened

FINEST_NOISE, FAINTEST_DATA = 0.005, 0.2  # they keep the level finite at both ends
ORDER, LONGEST_STEP = 4, 0.6
STEP_ERROR_PER_TOLERANCE = 10  # the estimate is the predictor's error; the corrected result is about this much closer
REPEAT_ABOVE = 3  # times the allowed error


def _iterate_unit_vectors(x: Tensor) -> Iterator[Tensor]:
    """Each unit vector in turn, the same for all rows."""
    for position in range(x[0].numel()):
        axis = x.new_zeros(x[0].numel())
        axis[position].fill_(1)
        yield axis.reshape(x.shape[1:]).expand_as(x)


def compute_divergence(
    field: Field, t: Tensor, x: Tensor, probe: Tensor | None = None, *, differentiable: bool = False
) -> tuple[Tensor, Tensor]:
    """The velocity and its divergence per row: exact, or Hutchinson's zᵀ J z for the `probe` z."""
    with torch.inference_mode(False), torch.enable_grad():
        if not (differentiable and x.requires_grad):
            x = x.detach().clone().requires_grad_()
        velocity = field(t.clone(), x)
        total = x.new_zeros(len(x))
        if velocity.requires_grad:
            for z in _iterate_unit_vectors(x) if probe is None else [probe]:
                (pulled,) = torch.autograd.grad(
                    velocity,
                    x,
                    z,
                    retain_graph=differentiable or probe is None,
                    create_graph=differentiable,
                    materialize_grads=True,
                )
                total = total + (pulled * z).reshape(len(x), -1).sum(1)
    return velocity if differentiable else velocity.detach(), total


def compute_level(tau: float) -> float:
    return math.log((1 - tau + FINEST_NOISE) / (tau + FAINTEST_DATA))


def compute_tau(level: Any) -> Any:
    """The inverse of `compute_level`, for a float or a tensor."""
    return (1 + FINEST_NOISE + FAINTEST_DATA) / (1 + math.e**level) - FAINTEST_DATA


def _solve_to_noise(
    field: CountedField, y: Tensor, span: tuple[float, float], tolerance: float
) -> tuple[Tensor, list[Node]]:
    """The state at the noise end, and d(log-density per dimension) / d(level) on the way there.

    Adams-Bashforth predicts, the one evaluation of the step corrects, and their difference sets the next step.
    """
    velocities: deque[Node] = deque(maxlen=ORDER)
    rates: list[Node] = []

    def evaluate(level: float, y: Tensor) -> tuple[Node, Node]:
        tau = compute_tau(level)
        values = field(tau, F.pad(y, (0, 1)))
        slope = -(tau + FAINTEST_DATA) * (1 - tau + FINEST_NOISE) / (1 + FINEST_NOISE + FAINTEST_DATA)  # of tau
        return (level, values[:, :-1]), (level, values[:, -1] * slope)

    level, end, allowed = compute_level(span[1]), compute_level(span[0]), STEP_ERROR_PER_TOLERANCE * tolerance
    longest = min(LONGEST_STEP, (end - level) / 4)
    velocity, rate = evaluate(level, y)
    velocities.append(velocity)
    rates.append(rate)
    step = min(longest, allowed**0.5)
    while level < end:
        target = end if level + step >= end else level + (end - level) / math.ceil((end - level) / step)
        predicted = integrate_polynomial(velocities, level, target, compute_tau)
        velocity, rate = evaluate(target, y + predicted)
        corrected = integrate_polynomial([*velocities, velocity], level, target, compute_tau)
        # An error in y matters in proportion to the noise that is there to be told from it.
        drift = compute_worst_sample_norm((corrected - predicted) / y.abs().clamp(min=1)) / (
            1 - compute_tau(target) + FINEST_NOISE
        )
        before, after = (
            integrate_polynomial([*rates[-ORDER:], *more], level, target, torch.positive) for more in ([], [rate])
        )
        error = float(torch.maximum(drift, (after - before).abs().max()))  # the step's one device read
        if not math.isfinite(error):
            raise field.make_divergence_error()
        excess = max(error, 1e-30) / allowed
        step = min(longest, (target - level) * min(2, max(0.2, 0.9 * excess ** (-1 / (len(velocities) + 1)))))
        if excess < REPEAT_ABOVE:
            level, y = target, y + corrected
            velocities.append(velocity)
            rates.append(rate)
        elif step < 1e-12:
            raise field.make_divergence_error()
    return y, rates


@torch.no_grad()
def solve_log_density(
    field: Straightened, x1: Tensor, probe: Tensor | None, tolerance: float
) -> tuple[Tensor, Tensor, int]:
    """x0 in units of sigma at the start, log p(x1) - log p(x0) per row, both in float64 on the CPU, and the NFE.

    `tolerance` is in nats per dimension.
    """
    from scipy.interpolate import CubicSpline

    dim, scale, spread = x1[0].numel(), float(field.scale(field.t_span[1])), 1 - field.span[0]

    def with_divergence(tau: Tensor, padded: Tensor) -> Tensor:
        velocity, total = compute_divergence(field, tau, padded[:, :-1].reshape(x1.shape), probe)
        return torch.cat([velocity.reshape(len(x1), -1), total[:, None] / dim], dim=1)

    counted = CountedField(with_divergence, x1, field.span, "the likelihood", MAX_ADAPTIVE_NFE)
    y0, rates = _solve_to_noise(
        counted, widen_to_float64(x1).reshape(len(x1), -1) / scale, field.span, check_tolerance(tolerance)
    )
    # The divergence never feeds back into y, so it can be integrated afterwards, with values on both sides.
    levels, values = zip(*rates, strict=True)
    change = torch.from_numpy(CubicSpline(levels, torch.stack(values).cpu()).integrate(levels[0], levels[-1]))
    return (y0.cpu() / spread).reshape(x1.shape), dim * (change - math.log(scale * spread)), counted.calls


def compute_normal_log_prob(x: Tensor) -> Tensor:
    """Of N(0, I), per row."""
    return -(x.square() + math.log(2 * math.pi)).reshape(len(x), -1).sum(1) / 2
