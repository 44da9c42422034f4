"""A multistep solver for straight coordinates: one evaluation a step, and nothing to fit.

Each step integrates the polynomial through the latest velocities (Adams-Bashforth), and the next evaluation then
corrects that step at no cost (Adams-Moulton). The polynomial is in the path's own time, in which the network was
trained and is smoothest.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fmlab.samplers.adams import Node, integrate_polynomial
from fmlab.samplers.base import SolveOptions, Solver
from fmlab.samplers.solvers import CountedField, Solution, count_steps, widen_to_float64
from fmlab.samplers.straight import Straightened


def choose_grid_and_order(field: Straightened, steps: int) -> tuple[list[float], int]:
    """Times crowd where tau matters most: at both ends. Diffusion paths already linger at the noise end.

    Long polynomials overshoot on coarse grids, and so do long middle steps: order and crowding rise with the budget.
    """
    (start, end), even = field.t_span, np.linspace(0, 1, steps + 1)
    lingers = field.tau(start + 0.2 * (end - start)) < 0.1
    crowded = np.sin(np.pi / 2 * even) ** (1 if lingers else 2)
    fine = steps >= (10 if lingers else 24)
    shares = crowded if fine and not lingers else (even + crowded) / 2
    return (start + (end - start) * shares).tolist(), 3 if fine else 2


@torch.no_grad()
def solve_multistep(
    field: Straightened,
    y0: Tensor,
    *,
    nfe: int | None,
    trajectory: bool,
    observe: Callable[[Tensor], None] = lambda velocity: None,
) -> Solution:
    steps = count_steps(nfe, 1, "multistep")
    grid, order = choose_grid_and_order(field, steps)
    counted = CountedField(field.evaluate_at_time, y0, field.t_span, "multistep", steps)
    taus = field.tau(torch.tensor(grid, dtype=torch.float64))
    nodes: deque[Node] = deque(maxlen=order + 1)
    corrected = predicted = widen_to_float64(y0)
    states = deque([y0], maxlen=None if trajectory else 1)
    for step in range(steps):
        nodes.append((grid[step], counted(grid[step], predicted)))
        observe(nodes[-1][1])
        if step:
            corrected = corrected + integrate_polynomial(nodes, grid[step - 1], grid[step], field.tau)
        predicted = corrected + integrate_polynomial(list(nodes)[-order:], grid[step], grid[step + 1], field.tau)
        states.append(predicted.to(y0))
    return Solution.of(states, taus.tolist(), counted, trajectory)


class Multistep(Solver):
    def solve(self, straight: Straightened, x0: Tensor, options: SolveOptions) -> Solution:
        return straight.run(partial(solve_multistep, nfe=options.calls, trajectory=options.trajectory), x0)
