"""Riemannian flow matching (Chen and Lipman, 2024) along geodesics from a uniform source:

x_t = exp_x1((1 - t) log_x1(x0)),    loss = |v(t, x_t) - dx_t/dt|²
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from fmlab.manifolds import Manifold
from fmlab.paths import Time, as_time, expand_time
from fmlab.runtime.inference import Field
from fmlab.runtime.modules import call_in_eval_mode


@dataclass(frozen=True)
class LogarithmicTime:
    """A variable u from 0 to 1 that is linear in log(1 - t + offset).

    Features of size s form while 1 - t is about s, so equal intervals of u resolve equal ratios of scale.
    """

    offset: float

    @property
    def log_range(self) -> float:
        return math.log1p(1 / self.offset)

    def compute_remaining_time(self, u: Any) -> Any:
        """1 - t, for a float, an array or a tensor."""
        return self.offset * (math.e ** (self.log_range * (1 - u)) - 1)

    def compute_rate(self, u: float) -> float:
        """dt/du"""
        return self.log_range * (self.compute_remaining_time(u) + self.offset)

    def compute_u(self, t: float) -> float:
        return 1 - math.log1p((1 - t) / self.offset) / self.log_range


@dataclass(frozen=True)
class GeodesicObjective:
    """The network's output, projected to the tangent space, is the velocity."""

    manifold: Manifold
    time: LogarithmicTime

    noise_count: ClassVar[int] = 0

    @property
    def t_span(self) -> tuple[float, float]:
        return 0.0, 1.0

    def estimate_loss(self, net: Field, t: Tensor, x0: Tensor, x1: Tensor) -> Tensor:
        """The mean over x0 and its reflection through x1, also uniform. Their gradient noise largely cancels."""
        remaining = self.time.compute_remaining_time(t)
        outward = self.manifold.compute_log_map(x1, self.manifold.convert_noise(x0))

        def compute_loss(outward: Tensor) -> Tensor:
            x, outward_at_x = self.manifold.follow_geodesic(x1, outward, remaining[:, None])
            velocity = self.manifold.project_tangent(x, net(1 - remaining, x))
            return (velocity + outward_at_x).square().mean(1)

        return (compute_loss(outward) + compute_loss(-outward)) / 2

    def field(self, net: Field) -> Field:
        """It is constant along the manifold's normals, so its Euclidean divergence is the Riemannian one."""

        def compute_velocity(t: Time, x: Tensor, **conditions: Tensor) -> Tensor:
            x = self.manifold.project(x)
            times = expand_time(as_time(t).reshape(-1), x, (len(x),))
            output = call_in_eval_mode(net, times, x, **conditions).to(x.dtype)
            return self.manifold.project_tangent(x, output)

        return compute_velocity
