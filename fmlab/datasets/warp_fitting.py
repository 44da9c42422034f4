"""The bounds of a column of numbers, and the warp that makes it about normal."""

import math

import numpy as np

from fmlab.codecs.warps import FIRST_KNOT, KNOT_COUNT, KNOT_SPACING, Warp

type Bounds = tuple[float | None, float | None]

LINEAR_SCALE = 1e4  # in standard deviations; asinh is linear well below it
BOUND_MARGIN = 5.0  # normal scores between the most extreme value and its bound
TAIL_GROWTH = 1.0  # a value just outside a bound then costs tens of nats, and not hundreds
SUBDIVISIONS = 5  # of a knot interval, for smoothing
DETAIL_PENALTY = 5.0  # nats, over the bandwidth: several times what fitting noise alone gains
MAX_EDGE_RATIO = 0.38  # 0.25 at the edge of a uniform density, 0.5 of a triangular one, and more for a tail
EDGE_SPACINGS = 8  # an edge lies further than this many mean spacings from the last value with probability exp(-8)


def _find_roundest(low: float, high: float) -> tuple[float, float]:
    """The lowest multiple of the largest power of ten in [low, high], and that power."""
    if low <= 0 <= high:
        return 0.0, math.inf
    exponent = math.ceil(math.log10(max(abs(low), abs(high))))
    while (candidate := round(math.ceil(low / 10.0**exponent) * 10.0**exponent, -exponent)) > high:
        exponent -= 1
    return candidate, 10.0**exponent


def _find_edge(ascending: np.ndarray, slack: float) -> float | None:
    """The lower bound, if the density does not vanish there. The values may extend `slack` beyond it."""
    count = max(10, math.isqrt(len(ascending)))
    if len(ascending) < 8 * count:
        return None
    near, far = ascending[[count, 4 * count]] - ascending[0]
    reach = EDGE_SPACINGS * near / count
    if not 0 < near < MAX_EDGE_RATIO * far or reach < 1e-12 * abs(ascending[0]):
        return None
    edge, unit = _find_roundest(ascending[0] + slack - reach, ascending[0] + slack)
    if unit > 10 * reach:
        return edge
    if len(ascending) < 500:  # with few rows, only a round number is evidence
        return None
    return ascending[0] if slack >= 0.5 else edge  # integers can have their bound as a value


def find_bounds(values: np.ndarray, spread: np.ndarray, step: float) -> Bounds:
    """The least and greatest possible value, where the data shows one. `spread` is `values`, dequantised by `step`."""
    ascending = np.sort(spread)
    lowest, highest, mean, std = values.min(), values.max(), values.mean(), values.std()
    low = _find_edge(ascending, step / 2)
    high = _find_edge(-ascending[::-1], step / 2)
    high = None if high is None else 0.0 - high
    if step:  # an edge of values on a grid is a grid point that holds many of them
        low = None if low is None else lowest - step * max(0, math.floor((lowest - low) / step + 1e-6))
        high = None if high is None else highest + step * max(0, math.floor((high - highest) / step + 1e-6))
    is_near_zero = abs(mean) < (50 if is_skewed_or_heavy_tailed(spread) else 5) * std
    if lowest >= 0 and (is_near_zero if low is None else low < 0):
        low = 0.0
    if highest <= 0 and (is_near_zero if high is None else high > 0):
        high = 0.0
    if high is None and lowest >= 0:  # proportions, percentages and bytes
        high = next((limit for limit in (1, 100, 255)[: 3 if step >= 1 else 2] if 0 <= limit - highest < std / 2), None)
    return (None if low is None else float(low)), (None if high is None else float(high))


def is_skewed_or_heavy_tailed(values: np.ndarray) -> bool:
    """Both by a margin that matters, and beyond the sampling noise of a normal column."""
    standard = (values - values.mean()) / values.std()
    noise = math.sqrt(6 / len(values))
    return bool(abs(np.mean(standard**3)) > max(0.5, 4 * noise) or np.mean(standard**4) - 3 > max(1, 12 * noise))


def fit_linear_warp(values: np.ndarray) -> Warp:
    return Warp(
        float(values.mean()), LINEAR_SCALE * float(values.std() or 1), 0.0, 0.0, [1 / LINEAR_SCALE] * KNOT_COUNT
    )


def _smooth_quantiles(y: np.ndarray) -> tuple[float, np.ndarray]:
    """Q(0) and the slopes of the quantile function Q(z), convolved with a Gaussian that narrows as rows increase."""
    from scipy.integrate import cumulative_trapezoid
    from scipy.ndimage import gaussian_filter1d
    from scipy.special import ndtri

    ascending, scores = np.sort(y), ndtri((np.arange(len(y)) + 0.5) / len(y))
    spacing = KNOT_SPACING / SUBDIVISIONS
    grid = FIRST_KNOT + spacing * np.arange((KNOT_COUNT - 1) * SUBDIVISIONS + 2) - spacing / 2
    slopes = np.diff(np.interp(grid, scores, ascending)) / spacing
    # The tails continue the slope short of the extremes, which may be outliers.
    outer = scores[-1] - np.array([1.5, 0.5])
    typical = np.ptp(np.interp([-1, 1], scores, ascending)) / 2 or y.std()
    for side, is_beyond in ((-1, grid[1:] < scores[0]), (1, grid[:-1] > scores[-1])):
        slopes[is_beyond] = max(np.ptp(np.interp(side * outer, scores, ascending)), typical / 2)
    knots = grid[:-1:SUBDIVISIONS] + spacing / 2
    median = float(np.median(y))

    def smooth(bandwidth: float) -> np.ndarray:
        return gaussian_filter1d(slopes, bandwidth / spacing, mode="nearest")[::SUBDIVISIONS].clip(typical / 50)

    def compute_penalised_log_likelihood(candidate: np.ndarray, bandwidth: float) -> float:
        heights = cumulative_trapezoid(candidate, knots, initial=0)
        z = np.interp(ascending, heights - heights[KNOT_COUNT // 2] + median, knots)
        return float(-np.sum(z**2 / 2 + np.log(np.interp(z, knots, candidate))) - DETAIL_PENALTY / bandwidth)

    # A narrower kernel must earn its detail, such as a gap between two modes, and never applies in the tails.
    widest = max(0.2, 1.5 * len(y) ** -0.2)
    coarse = smooth(widest)
    centrality = np.exp(-((knots / 2) ** 6))
    candidates = {width: coarse + centrality * (smooth(width) - coarse) for width in widest / np.array([1, 2, 4, 8])}
    best = max(candidates, key=lambda width: compute_penalised_log_likelihood(candidates[width], width))
    return median, np.array([float(f"{slope:.5g}") for slope in candidates[best]])


def fit_warp(values: np.ndarray, bounds: Bounds) -> Warp:
    """`values` are dequantised, and `bounds` include the half step that this adds."""
    low, high = bounds
    if low is None and high is None:
        origin = float(np.median(values))
        scale = 3 * float(np.median(abs(values - origin)) or values.std())
        median, slopes = _smooth_quantiles(np.arcsinh((values - origin) / scale))
        return Warp(origin, scale, 0.0, median, slopes.tolist(), TAIL_GROWTH)
    origin = next(bound for bound in bounds if bound is not None)
    span = 0.0 if low is None or high is None else high - low
    distances = [abs(values - bound) for bound in bounds if bound is not None]
    is_inside = np.min(distances, axis=0) > 0

    def fit_spline(scale: float) -> Warp:
        distance = values[is_inside] - origin
        y = np.arcsinh(distance / scale) - (np.arcsinh((span - distance) / scale) if span else 0)
        median, slopes = _smooth_quantiles(y)
        return Warp(origin, scale, span, median, slopes.tolist(), TAIL_GROWTH)

    gaps = np.array([distance[is_inside].min() for distance in distances])
    slopes = np.array(fit_spline(1e-3 * gaps.min()).slopes)
    tail_slopes = slopes[[end for end, bound in zip((0, -1), bounds, strict=True) if bound is not None]]
    return fit_spline(float((gaps * np.exp(-BOUND_MARGIN * tail_slopes.clip(max=10))).min()))
