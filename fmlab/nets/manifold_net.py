"""A multilayer perceptron for points on the sphere or a torus."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmlab.nets.context import ContextEncoder
from fmlab.nets.layers import LabelEmbedding, init_zero
from fmlab.runtime.traits import NetworkTraits

MIN_FREQUENCY = 1.5
DAMPING = 1.5  # a wave of frequency f is scaled by exp(-(DAMPING f (1 - t))²)
TIME_FEATURE_COUNT = 8


def _draw_integer_waves(dim: int, frequencies: Tensor) -> Tensor:
    """(dim, waves). Each involves two angles at most, since a dense wave in many dimensions can only memorise."""
    ranks = torch.rand(dim, len(frequencies)).argsort(0)
    directions = F.normalize(torch.randn(dim, len(frequencies)) * (ranks < 2), dim=0)
    return torch.round(directions * frequencies)


class ManifoldNet(nn.Module):
    """Maps t of shape () or (N,) and x of shape (N, dim) to the shape of x, from plane waves of x at every scale.

    Args:
        dim: Coordinates of a point: 3 on the sphere, or the number of angles.
        width: Of each hidden layer.
        depth: Hidden layers.
        periodic: The output has period 2π in each coordinate, as a torus needs.
        fourier: The number of waves. Each is damped while the path's noise exceeds its wavelength.
        max_frequency: Of the waves, per radian. Its reciprocal is about the smallest feature that can be learned.
        classes: If positive, the network takes `labels`; the label `classes` means "any".
        context_shape: If given, the network takes `context` of shape (N, *context_shape).
    """

    traits = NetworkTraits(graph_safe=True)
    waves: Tensor
    time_frequencies: Tensor

    def __init__(
        self,
        dim: int = 3,
        width: int = 64,
        depth: int = 4,
        *,
        periodic: bool = False,
        fourier: int = 96,
        max_frequency: float = 128.0,
        classes: int = 0,
        context_shape: Sequence[int] = (),
    ) -> None:
        super().__init__()
        if not max_frequency >= MIN_FREQUENCY:
            raise ValueError(f"max_frequency must be at least {MIN_FREQUENCY}, not {max_frequency}.")
        self.config = {
            "dim": dim,
            "width": width,
            "depth": depth,
            "periodic": periodic,
            "fourier": fourier,
            "max_frequency": max_frequency,
            "classes": classes,
            "context_shape": list(context_shape),
        }
        self.periodic = periodic
        self.max_frequency = max_frequency
        frequencies = torch.logspace(math.log10(MIN_FREQUENCY), math.log10(max_frequency), fourier)
        if periodic:
            self.register_buffer("waves", _draw_integer_waves(dim, frequencies))
        else:
            self.register_buffer("waves", F.normalize(torch.randn(dim, fourier), dim=0) * frequencies)
        time_frequencies = 0.75 * math.pi * torch.arange(1, TIME_FEATURE_COUNT + 1) / math.log1p(max_frequency)
        self.register_buffer("time_frequencies", time_frequencies, persistent=False)
        self.stem = nn.Linear((2 if periodic else 1) * dim + 2 * fourier + TIME_FEATURE_COUNT, width)
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 1))
        self.head = init_zero(nn.Linear(width, dim))
        self.label = LabelEmbedding(classes, width) if classes else None
        self.context = ContextEncoder(context_shape, width) if context_shape else None

    def list_hidden_matrices(self) -> list[Tensor]:
        return [layer.get_parameter("weight") for layer in self.hidden]

    def forward(self, t: Tensor, x: Tensor, labels: Tensor | None = None, context: Tensor | None = None) -> Tensor:
        remaining = (1 - t).to(x).reshape(-1, 1)
        time_features = torch.cos(torch.log(remaining + 1 / self.max_frequency) * self.time_frequencies)
        exponents = -(DAMPING * remaining).square() * self.waves.square().sum(0)
        amplitudes = exponents.clamp(min=-20).exp()  # denormals are slow
        phases = (x[:, :, None] * self.waves).sum(1)  # TF32 or autocast would round a matrix product's inputs
        position = [x.cos(), x.sin()] if self.periodic else [x]
        features = [*position, amplitudes * phases.cos(), amplitudes * phases.sin(), time_features.expand(len(x), -1)]
        h = self.stem(torch.cat(features, dim=1))
        if self.label:
            h = h + self.label(labels)
        if self.context:
            h = h + self.context(context)
        h = F.silu(h)
        for layer in self.hidden:
            h = F.silu(layer(h))
        return self.head(h)
