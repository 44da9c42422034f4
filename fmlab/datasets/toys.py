"""Two-dimensional distributions with known densities."""

import math
from typing import Any

import torch
from torch import Tensor

from fmlab.flows.exact import GaussianMixture


class Checkerboard:
    """Uniform on 8 cells of a 4 x 4 board, at the paper's scale."""

    cell = 1 / 0.45

    def sample(self, n: int, seed: int = 0) -> Tensor:
        across, up, band = torch.rand(3, n, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        x = 4 * across - 2
        return torch.stack([x, up + x.floor() % 2 - 2 * (band < 0.5)], dim=1) * self.cell

    def log_prob(self, x: Any) -> Tensor:
        cells = (torch.as_tensor(x, dtype=torch.float64) / self.cell).floor()
        inside = (cells.sum(1) % 2 == 0) & ((cells >= -2) & (cells < 2)).all(1)
        return inside.double().log() - math.log(8 * self.cell**2)


def _place_on_circle(radius: Tensor | float, angle: Tensor) -> Tensor:
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)


def _build_moons() -> GaussianMixture:
    arc = _place_on_circle(2.0, torch.linspace(0, math.pi, 32)) - torch.tensor([1.0, 0.5])
    return GaussianMixture(torch.cat([arc, -arc]), std=0.2)


def _build_spiral() -> GaussianMixture:
    along = torch.linspace(0.02, 1, 96).sqrt()  # evenly spaced along the curve
    return GaussianMixture(_place_on_circle(3.5 * along, 4 * math.pi * along), std=0.18)


TOYS: dict[str, Checkerboard | GaussianMixture] = {
    "checkerboard": Checkerboard(),
    "moons": _build_moons(),
    "gaussians": GaussianMixture(_place_on_circle(3.0, torch.arange(8) * math.pi / 4), std=0.3),
    "spiral": _build_spiral(),
}
