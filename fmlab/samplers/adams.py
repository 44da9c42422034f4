"""The step that multistep solvers share: integrate the polynomial through the latest values."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fmlab.samplers.runge_kutta import add_weighted

SLICES = 64  # of a step

Node = tuple[float, Tensor]


def integrate_polynomial(
    nodes: Sequence[Node], start: float, end: float, measure: Callable[[Tensor], Tensor]
) -> Tensor:
    """∫ p(s) d measure(s) from start to end, where the polynomial p passes through the (s, value) nodes."""
    edges = np.linspace(0, 1, SLICES + 1)
    widths = measure(torch.from_numpy(start + (end - start) * edges)).diff().numpy()
    moments = widths @ np.vander((edges[1:] + edges[:-1]) / 2, len(nodes))
    positions = (np.array([position for position, _ in nodes]) - start) / (end - start)
    weights = np.linalg.solve(np.vander(positions).T, moments).tolist()
    return add_weighted(None, weights, [value for _, value in nodes])
