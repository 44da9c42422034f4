"""Pairs the source's rows with the data's, within a group of a batch."""

import numpy as np
import torch
from torch import Tensor

GROUP_SIZE = 256
MAX_SINKHORN_ITERATIONS = 500
MARGINAL_TOLERANCE = 0.002
WARM_START_TEMPERATURE = 0.015  # of the mean cost
WARM_START_ITERATIONS = 40
BRIDGE_MARGIN = 1e-3  # the bridge's velocity is unbounded at both ends of t


def _compute_cost(x0: Tensor, x1: Tensor, labels: Tensor | None) -> Tensor:
    """Squared distances, up to terms that no pairing changes; (x1, x0). Rows pair only within a class.

    Each class must still see the whole source.
    """
    x0, x1 = x0.flatten(1), x1.flatten(1)
    cost = -2 * (x1 - x1.mean(0)) @ (x0 - x0.mean(0)).T
    return cost if labels is None else cost.masked_fill(labels[:, None] != labels, torch.inf)


def _balance_columns(kernel: np.ndarray, max_iterations: int) -> np.ndarray:
    """Sinkhorn's scale for each column."""
    scale = np.ones(len(kernel), kernel.dtype)
    for iteration in range(max_iterations):
        previous, scale = scale, 1 / (1 / (kernel @ scale) @ kernel)
        if iteration % 10 == 9 and abs(previous / scale - 1).mean() < MARGINAL_TOLERANCE:
            break
    return scale


def find_optimal_order(x0: Tensor, x1: Tensor, labels: Tensor | None) -> Tensor:
    """The order of x0 with the least total squared distance to x1."""
    from scipy.optimize import linear_sum_assignment

    cost = _compute_cost(x0, x1, labels).cpu().double().numpy()
    cost -= cost.min(1, keepdims=True)
    cost -= cost.min(0)
    # Approximate potentials leave the optimum as it is, and speed up the exact solver.
    temperature = WARM_START_TEMPERATURE * cost.mean(where=cost < np.inf) or 1.0
    kernel = np.exp(-np.minimum(cost / temperature, 40).astype(np.float32))  # denormals are slow
    scale = _balance_columns(kernel, WARM_START_ITERATIONS)
    return torch.from_numpy(linear_sum_assignment(cost - temperature * np.log(scale))[1]).to(x0.device)


def draw_sinkhorn_order(x0: Tensor, x1: Tensor, labels: Tensor | None, sigma: float, uniform: Tensor) -> Tensor:
    """For each row of x1, a row of x0 drawn by `uniform` from the entropic plan of a bridge with noise `sigma`."""
    logits = -_compute_cost(x0, x1, labels).cpu().double() / (2 * sigma**2)
    for _ in range(3):  # in the log domain, so that the kernel does not underflow
        logits = logits.log_softmax(0).log_softmax(1)
    kernel = logits.clamp(min=-300).exp().masked_fill(logits.isinf(), 0).numpy()
    cumulative = torch.from_numpy(kernel * _balance_columns(kernel, MAX_SINKHORN_ITERATIONS)).cumsum(1)
    order = torch.searchsorted(cumulative, uniform.cpu()[:, None] * cumulative[:, -1:], right=True)
    return order[:, 0].clamp(max=len(x0) - 1).to(x0.device)


def add_bridge_noise(t: Tensor, x0: Tensor, x1: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The ends of the straight line that has the position and velocity, at t, of a Brownian bridge from x0 to x1.

    The bridge lies sqrt(t (1 - t)) `noise` from the line between them.
    """
    t = t.clamp(BRIDGE_MARGIN, 1 - BRIDGE_MARGIN).reshape(-1, *[1] * (x0.ndim - 1))
    ratio = (t / (1 - t)).sqrt()
    return x0 + ratio / 2 * noise, x1 + noise / (2 * ratio)
