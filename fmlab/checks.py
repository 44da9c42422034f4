"""Numerical checks that a path is a valid bridge from noise to data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fmlab.flows.exact import GaussianMixture
from fmlab.objectives.methods import Field
from fmlab.paths import GaussianPath
from fmlab.samplers.likelihood import compute_divergence
from fmlab.samplers.solvers import SolverError

MOST_LEAK = 0.05
MOST_BLUR = 0.25


@dataclass(frozen=True)
class PathReport:
    leak: float
    """alpha/sigma at t = 0: how much data the source holds. At 0 it is independent of the data."""
    blur: float
    """sigma at the last time: how much noise the samples keep."""
    continuity_residual: float
    transport_error: float

    def __repr__(self) -> str:
        source = (
            f"is nearly independent of the data (alpha/sigma = {self.leak:.2g})"
            if self.leak > 1e-12
            else "is pure noise"
        )
        return f"Valid path: its source {source}, and it ends with noise of size {round(self.blur, 12):.2g}."


def continuity_residual(mixture: GaussianMixture, path: GaussianPath, field: Field, t: float, x: Tensor) -> float:
    """The largest |dp/dt + div(p v)| at the points `x`, relative to the largest |dp/dt|. Theorem 1 says it is 0."""
    step = 1e-6
    change = (mixture.log_prob(x, path, t + step).exp() - mixture.log_prob(x, path, t - step).exp()) / (2 * step)

    def flux(t: Tensor, x: Tensor) -> Tensor:
        return mixture.log_prob(x, path, t).exp()[:, None] * field(t, x)

    outflow = compute_divergence(flux, torch.tensor(t, dtype=torch.float64), x)[1]
    return float((change + outflow).abs().max() / (change.abs().max() + 1e-6))


def _require(holds: bool | Tensor, check: str, reason: str) -> None:
    if not holds:
        raise ValueError(f"The path fails the {check} check: {reason}")


def check_schedule(path: GaussianPath) -> tuple[float, float]:
    """The quick checks, of end points and finiteness. Returns the leak and the blur."""
    t = torch.linspace(0, path.t_max, 1001, dtype=torch.float64)
    alpha, sigma = path.schedule(t)
    shaped = all(isinstance(value, Tensor) and value.shape == t.shape for value in (alpha, sigma))
    _require(shaped, "shape", "schedule(t) must return two tensors shaped like t; for a constant, use ones_like(t).")
    for name, values in zip(("alpha", "sigma", "alpha'", "sigma'"), (alpha, sigma, *path.rates(t)), strict=True):
        at = t[values.isfinite().int().argmin()]
        hint = " Set t_max below 1 to stop short of it." if at == 1 else ""
        _require(values.isfinite().all(), "finiteness", f"{name} is not finite at t = {at:g}.{hint}")
    leak, blur = abs(float(alpha[0] / sigma[0])), float(sigma[-1])
    start, end = (f"(alpha, sigma) is ({alpha[i]:.3g}, {sigma[i]:.3g})" for i in (0, -1))
    _require(sigma[0] > 0 and leak <= MOST_LEAK, "end point", f"at t = 0, {start}, which is not noise.")
    _require(
        abs(alpha[-1] - 1) < 0.01 and -1e-9 < blur <= MOST_BLUR, "end point", f"at t = 1, {end}, which is not data."
    )
    _require((sigma[:-1] > 0).all(), "finiteness", f"sigma reaches 0 early, at t = {t[sigma[:-1].argmin()]:g}.")
    rises = (alpha / (alpha + sigma)).diff()
    _require(rises.min() > -1e-12, "transport", f"alpha/sigma must rise, but it falls at t = {t[rises.argmin()]:g}.")
    return leak, blur


def check_path(path: GaussianPath) -> PathReport:
    """Test the end points, finiteness, the continuity equation and transport to a known target.

    Raises ValueError, naming the test that failed.

    Args:
        path: Any `GaussianPath`.
    """
    leak, blur = check_schedule(path)
    mixture, x = GaussianMixture([[-1.0], [2.0]], std=[0.3, 0.6]), torch.linspace(-4, 4, 81).double()[:, None]
    field = mixture.flow(path).field
    residual = max(continuity_residual(mixture, path, field, share * path.t_max, x) for share in (0.1, 0.35, 0.6, 0.9))
    _require(
        residual < 1e-4,
        "continuity equation",
        f"the relative residual is {residual:.2g}. Is the schedule made of differentiable torch operations alone?",
    )

    # A Gaussian target's flow is affine, so we know where each x0 must land.
    mean, std, x0 = 1.0, 0.5, torch.tensor([[-2.0], [0.0], [2.0]], dtype=torch.float64)
    try:
        landed = torch.from_numpy(GaussianMixture([[mean]], std).flow(path).sample(noise=x0, solver="dopri5").x)
    except SolverError as error:
        raise ValueError(f"The path fails the transport check: {error}") from error
    miss = float((landed - (mean + (std**2 + blur**2) ** 0.5 * x0)).abs().max())
    _require(miss < 0.02 + leak, "transport", f"samples of N({mean}, {std}²) land up to {miss:.2g} from their place.")
    return PathReport(leak, blur, residual, miss)
