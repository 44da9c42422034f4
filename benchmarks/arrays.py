"""Log-densities of series and fields after a minute of training, beside exact ones and a Gaussian fit."""

import sys

import numpy as np
from scipy.integrate import solve_ivp
from scipy.stats import multivariate_normal

import fmlab

TRAIN_COUNT, TEST_COUNT = 4000, 200
type Problem = tuple[np.ndarray, np.ndarray | None]
"""Examples, and the exact log-density of the last TEST_COUNT if it is known."""


def draw_gaussian(covariances: list[np.ndarray], offsets: list[float], scales: list[float]) -> Problem:
    """Independent channels, as (N, C, values)."""
    generator = np.random.default_rng(0)
    channels, log_prob = [], np.zeros(TEST_COUNT)
    for covariance, offset, scale in zip(covariances, offsets, scales, strict=True):
        distribution = multivariate_normal(np.full(len(covariance), offset), scale**2 * covariance)
        channels.append(distribution.rvs(TRAIN_COUNT + TEST_COUNT, random_state=generator))
        log_prob += distribution.logpdf(channels[-1][-TEST_COUNT:])
    return np.stack(channels, axis=1), log_prob


def draw_ar1() -> Problem:
    """(N, 50, 3), with coefficients 0.95, 0.5 and -0.7."""
    lags = abs(np.arange(50)[:, None] - np.arange(50))
    series, log_prob = draw_gaussian([rho**lags for rho in (0.95, 0.5, -0.7)], [1e4, -3, 0], [200, 0.01, 1])
    return series.swapaxes(1, 2), log_prob


def draw_random_field() -> Problem:
    """(N, 2, 15, 13): an exponential covariance, and a Matérn 3/2 one."""
    points = np.indices((15, 13)).reshape(2, -1).T
    distances = np.linalg.norm(points[:, None] - points, axis=2) / 3
    fields, log_prob = draw_gaussian([np.exp(-distances), (1 + distances) * np.exp(-distances)], [300, 0], [5, 1e-3])
    return fields.reshape(-1, 2, 15, 13), log_prob


def draw_lorenz() -> Problem:
    """(N, 32, 3): trajectories on the attractor, 0.05 apart, observed with noise of std 0.3."""

    def compute_velocity(t: float, state: np.ndarray) -> np.ndarray:
        x, y, z = state.reshape(3, -1)
        return np.concatenate([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    generator = np.random.default_rng(0)
    start = generator.normal(0, 5, 3 * (TRAIN_COUNT + TEST_COUNT))
    times = 20 + 0.05 * np.arange(32)
    states = solve_ivp(compute_velocity, (0, times[-1]), start, t_eval=times, rtol=1e-5).y
    series = states.reshape(3, -1, 32).transpose(1, 2, 0)
    return series + generator.normal(0, 0.3, series.shape), None


PROBLEMS = {"ar1": draw_ar1, "field": draw_random_field, "lorenz": draw_lorenz}

if __name__ == "__main__":
    for name in sys.argv[1:] or PROBLEMS:
        data, exact = PROBLEMS[name]()
        train, test = data[:TRAIN_COUNT], data[TRAIN_COUNT:]
        std = train.reshape(TRAIN_COUNT, -1).std(0)
        rows = data.reshape(len(data), -1) / std
        gaussian = multivariate_normal(rows[:TRAIN_COUNT].mean(0), np.cov(rows[:TRAIN_COUNT].T))
        flow = fmlab.train(train, minutes=1)
        ours = flow.log_prob(test)
        references = {"a full Gaussian fit": gaussian.logpdf(rows[TRAIN_COUNT:]) - np.log(std).sum(), "exact": exact}
        for reference, log_prob in references.items():
            if log_prob is not None:
                gap = (ours - log_prob) / flow.dim
                print(
                    f"{name}: {gap.mean():+.4f} ± {gap.std() / TEST_COUNT**0.5:.4f} nats a dimension over {reference}"
                )
