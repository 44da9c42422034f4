"""The reverse diffusion with the flow's marginals, by SDE-DPM-Solver++(2M) (Lu et al., 2022), in straight coordinates.

With D the predicted data and r the ratio by which noise / data falls over a step from tau to tau':

    y' = (1 - tau') / (1 - tau) r y + tau' (1 - r²) D + (1 - tau') sqrt(1 - r²) z,    z ~ N(0, I)
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fmlab.samplers.base import SolveOptions, Solver
from fmlab.samplers.multistep import choose_grid_and_order
from fmlab.samplers.solvers import CountedField, Solution, count_steps, widen_to_float64
from fmlab.samplers.straight import Straightened


class Step(NamedTuple):
    """Its mean is `gain` noise scales times D + `extrapolation` (D - the previous D), plus a term in y."""

    tau: float
    ratio: float
    gain: float
    extrapolation: float
    noise: Tensor


@torch.no_grad()
def solve_sde(
    field: Straightened, y0: Tensor, options: SolveOptions, observe: Callable[[Step], None] = lambda step: None
) -> Solution:
    step_count = count_steps(options.calls, 1, "sde")
    grid, _ = choose_grid_and_order(field, step_count)
    counted = CountedField(field.evaluate_at_time, y0, field.t_span, "sde", step_count)
    taus = field.tau(torch.tensor(grid, dtype=torch.float64)).tolist()
    states = deque([widen_to_float64(y0)], maxlen=None if options.trajectory else 1)
    previous_ratio, previous_data = 0.0, states[0]
    for step in range(step_count):
        y, tau, next_tau = states[-1], taus[step], taus[step + 1]
        data = y + (1 - tau) * counted(grid[step], y)
        ratio = tau * (1 - next_tau) / (next_tau * (1 - tau))
        extrapolation = 0.0
        if ratio > 0 and previous_ratio > 0:  # linear in log(noise / data), at most one earlier step ahead
            extrapolation = min(1, math.log(ratio) / math.log(previous_ratio)) / 2
        data_weight = next_tau * (1 - ratio**2)
        noise_scale = (1 - next_tau) * math.sqrt(1 - ratio**2)
        noise = options.draw_noise(step, y)
        mean = (1 - next_tau) / (1 - tau) * ratio * y + data_weight * data.lerp(previous_data, -extrapolation)
        states.append(mean + noise_scale * noise)
        observe(Step(tau, ratio, data_weight / max(noise_scale, 1e-30), extrapolation, noise))
        previous_ratio, previous_data = ratio, data
    return Solution.of(states, taus, counted, options.trajectory)


class Stochastic(Solver):
    is_stochastic = True

    def solve(self, straight: Straightened, x0: Tensor, options: SolveOptions) -> Solution:
        return straight.run(partial(solve_sde, options=options), x0)
