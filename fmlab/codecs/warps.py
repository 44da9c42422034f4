"""Smooth increasing maps from a column's values to about N(0, 1), in two steps:

    y = asinh((value - origin) / scale) - asinh((origin + span - value) / scale)        y = Q(z)

The second term exists only for a column with two bounds. Beyond `scale` from a bound, asinh is a logarithm, so y is a
log or a logit. Unlike those it is defined outside the bounds, where a row gets a very low but finite density.
Q is a quadratic spline through the smoothed quantiles of y.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Transform, constraints

KNOT_SPACING = 0.05
KNOT_COUNT = 201
FIRST_KNOT = -KNOT_SPACING * (KNOT_COUNT // 2)
MAX_EXPONENT = 600.0  # sinh of it is finite in float64


@dataclass(frozen=True)
class Warp:
    origin: float
    scale: float
    span: float
    """The distance between two bounds, or 0."""
    median: float
    """Q(0)"""
    slopes: list[float]
    """Q' at each knot."""
    tail_growth: float = 0.0
    """Beyond the outer knots, Q' grows by this share in each unit of z."""


def _compute_log_cosh(x: Tensor) -> Tensor:
    return torch.logaddexp(x, -x) - 0.6931471805599453


class WarpStack:
    """The warps of D columns, for tensors of shape (..., D) with the device and dtype of `like`."""

    def __init__(self, warps: Sequence[Warp], like: Tensor) -> None:
        parameters = torch.tensor(
            [[w.origin, w.scale, w.span, w.median, w.tail_growth] for w in warps], dtype=torch.float64
        )
        origin, scale, span, median, tail_growth = parameters.reshape(-1, 5).unbind(1)
        slopes = torch.tensor([warp.slopes for warp in warps], dtype=torch.float64).reshape(-1, KNOT_COUNT)
        heights = F.pad((slopes[:, 1:] + slopes[:, :-1]).cumsum(1) * KNOT_SPACING / 2, (1, 0))
        self.heights = (heights - heights[:, KNOT_COUNT // 2, None] + median[:, None]).to(like)
        self.slopes = slopes.to(like)
        curvatures = [-tail_growth * slopes[:, 0], slopes.diff() / KNOT_SPACING, tail_growth * slopes[:, -1]]
        self.curvatures = torch.column_stack(curvatures).to(like)
        self.origin = origin.to(like)
        self.scale = scale.to(like)
        self.span = span.to(like)
        self.log_scale = scale.log().to(like)
        self.log_half_span = torch.where(span > 0, span / scale / 2, 1).log().to(like)
        self.has_two_bounds = (span > 0).to(like.device)
        self.column_indices = torch.arange(len(warps), device=like.device)

    def _select_piece(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The knot, Q, Q' and Q'' at the start of each piece. Index -1 is the lower tail."""
        knot_index = index.clamp(0, KNOT_COUNT - 1)
        height, slope = (table[self.column_indices, knot_index] for table in (self.heights, self.slopes))
        curvature = self.curvatures[self.column_indices, index + 1]
        return FIRST_KNOT + KNOT_SPACING * knot_index.to(height), height, slope, curvature

    def _evaluate_spline(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Q(z) and Q'(z)"""
        position = (z.detach().nan_to_num() - FIRST_KNOT) / KNOT_SPACING
        knot, height, slope, curvature = self._select_piece(position.clamp(-1, KNOT_COUNT - 1).floor().long())
        offset = z - knot
        return height + offset * (slope + curvature * offset / 2), slope + curvature * offset

    def _split_terms(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The two asinh terms whose difference is y. With one bound, the first is y."""
        mean = torch.asinh((self.log_half_span - _compute_log_cosh(y / 2)).exp())
        return torch.where(self.has_two_bounds, mean + y / 2, y), mean - y / 2

    def to_scores(self, values: Tensor) -> Tensor:
        distance = values - self.origin
        return self._convert_distances(distance / self.scale, (self.span - distance) / self.scale)

    def shift_scores(self, z: Tensor, offsets: Tensor) -> Tensor:
        """`to_scores(to_values(z) + offsets)`, in a way that is accurate in float32 near both bounds."""
        lower, upper = (term.clamp(-80, 80).sinh() for term in self._split_terms(self._evaluate_spline(z)[0]))
        return self._convert_distances(lower + offsets / self.scale, upper - offsets / self.scale)

    def _convert_distances(self, lower: Tensor, upper: Tensor) -> Tensor:
        """z, from the distances to the two bounds in units of `scale`."""
        y = torch.asinh(lower) - self.has_two_bounds * torch.asinh(upper)
        by_column = y.detach().flatten(0, -2).T.contiguous()
        index = torch.searchsorted(self.heights, by_column, right=True).T.reshape(y.shape) - 1
        knot, height, slope, curvature = self._select_piece(index)
        rise = y - height
        return knot + 2 * rise / (slope + (slope**2 + 2 * curvature * rise).sqrt())

    def to_values(self, z: Tensor) -> Tensor:
        lower, _ = self._split_terms(self._evaluate_spline(z)[0])
        return self.origin + self.scale * lower.clamp(-MAX_EXPONENT, MAX_EXPONENT).sinh()

    def compute_log_slope(self, z: Tensor) -> Tensor:
        """log(dz / d value). It takes z, and not the value, so that float32 suffices."""
        y, slope = self._evaluate_spline(z)
        lower, upper = (-_compute_log_cosh(term) for term in self._split_terms(y))
        return torch.where(self.has_two_bounds, torch.logaddexp(lower, upper), lower) - self.log_scale - slope.log()


class WarpTransform(Transform):
    """From normal scores to values, for rows of shape (..., D). It computes in float64, since bounds need that."""

    bijective = True
    domain = codomain = constraints.real_vector

    def __init__(self, warps: Sequence[Warp]) -> None:
        super().__init__()
        self.stack = WarpStack(warps, torch.empty(0, dtype=torch.float64))

    def _call(self, x: Tensor) -> Tensor:
        return self.stack.to_values(x.cpu().double()).to(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.stack.to_scores(y.cpu().double()[None])[0].to(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.stack.compute_log_slope(x.cpu().double()).sum(-1).to(x)
