"""Four tasks of sbibm (Lueckmann et al., 2021). Its wheel holds the observations and reference posteriors."""

import bz2
import io
import math
import zipfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal, Uniform


class Task(NamedTuple):
    prior: Distribution
    simulate: Callable[[Tensor], Tensor]
    published_npe: float
    """Quoted: NPE's mean C2ST at 10,000 simulations."""


def simulate_two_moons(theta: Tensor) -> Tensor:
    angle = math.pi * (torch.rand(len(theta)) - 0.5)
    radius = 0.1 + 0.01 * torch.randn(len(theta))
    first, second = theta.T / math.sqrt(2)
    return torch.stack([radius * angle.cos() + 0.25 - (first + second).abs(), radius * angle.sin() + second - first], 1)


def simulate_slcp(theta: Tensor) -> Tensor:
    """Four draws from a 2-D Gaussian with means theta[:2], standard deviations theta[2:4]² and a correlation."""
    first, second = torch.randn(2, len(theta), 4)
    correlation = theta[:, 4:].tanh()
    standardized = torch.stack([first, correlation * first + (1 - correlation**2).sqrt() * second], 2)
    points = theta[:, None, :2] + theta[:, None, 2:4] ** 2 * standardized
    return (points + 1e-3 * torch.randn_like(points)).flatten(1)


def add_gaussian_noise(theta: Tensor) -> Tensor:
    return theta + math.sqrt(0.1) * torch.randn_like(theta)


def make_box(dim: int, bound: float) -> Distribution:
    return Independent(Uniform(torch.full((dim,), -bound), torch.full((dim,), bound)), 1)


TASKS = {
    "two_moons": Task(make_box(2, 1.0), simulate_two_moons, 0.606),
    "slcp": Task(make_box(5, 3.0), simulate_slcp, 0.901),
    "gaussian_linear": Task(Independent(Normal(torch.zeros(10), math.sqrt(0.1)), 1), add_gaussian_noise, 0.552),
    "gaussian_linear_uniform": Task(make_box(10, 1.0), add_gaussian_noise, 0.553),
}


def read_reference(wheel: str, task: str, number: int) -> tuple[np.ndarray, np.ndarray]:
    """Observation `number`, from 1 to 10, and 10,000 samples of its posterior."""
    directory = f"sbibm/tasks/{task}/files/num_observation_{number}"
    with zipfile.ZipFile(wheel) as archive:
        observation = archive.read(f"{directory}/observation.csv")
        samples = bz2.decompress(archive.read(f"{directory}/reference_posterior_samples.csv.bz2"))
    return tuple(np.loadtxt(io.BytesIO(text), np.float32, delimiter=",", skiprows=1) for text in (observation, samples))
