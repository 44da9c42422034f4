"""Seconds for bits/dim within 0.01 of converged, beside flow_matching's, on the same probe and dequantisation.

Arguments: a run directory or diffusers model, its images (a built-in name or a file), and how many of them.
"""

import math
import sys
from collections.abc import Callable
from unittest.mock import patch

import numpy as np
import torch
from flow_matching.solver import ODESolver

import fmlab
from benchmarks.measure import describe_machine, time_call_on_one_thread
from fmlab.runtime.randomness import Purpose, draw_rows

WITHIN = 0.01  # the mean absolute error of an image, so that errors cannot cancel
LADDER = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)

Result = tuple[np.ndarray, float]
"""Bits/dim of each image, and the NFE."""


def ours(flow: fmlab.Flow, images: np.ndarray, tolerance: float | None) -> Result:
    result = flow.likelihood(images, tolerance=tolerance, batch_size=len(images))
    return -result.log_prob / (flow.dim * math.log(2)), result.nfe


def peer(flow: fmlab.Flow, images: np.ndarray, tolerance: float) -> Result:
    draw = {
        purpose: draw_rows(0, purpose, range(len(images)), flow.shape)
        for purpose in (Purpose.PROBE, Purpose.DEQUANTISE)
    }
    x1, (start, end), calls = flow.units.encode(torch.from_numpy(images), draw[Purpose.DEQUANTISE]), flow.t_span, []

    def model(x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        calls.append(t)  # it steps past its interval, where the path does not exist
        return (end - start) * flow.velocity(start + (end - start) * t.double().clamp(0, 1), x)

    source = torch.distributions.Normal(0, float(flow.path.schedule(torch.tensor(start))[1]))
    with patch("torch.randn_like", return_value=-draw[Purpose.PROBE]):  # it takes no probe, so it is made to draw ours
        _, log_prob = ODESolver(model).compute_likelihood(
            x1, lambda x: source.log_prob(x).flatten(1).sum(1), None, "dopri5", tolerance, tolerance
        )
    return -(log_prob.numpy() + flow.units.log_jacobian) / (flow.dim * math.log(2)), len(calls)


def main() -> None:
    flow = fmlab.load(sys.argv[1], device="cpu")
    images = fmlab.open_dataset(sys.argv[2]).held_out.some(int(sys.argv[3])).rows
    converged, nfe = peer(flow, images, 1e-5)
    print(
        f"{describe_machine()}; {len(images)} images; "
        f"flow_matching at its default of 1e-5 took {nfe} NFE, and is the reference"
    )

    def passes(solve: Callable[..., Result], tolerance: float | None) -> bool:
        (bits, nfe), seconds = time_call_on_one_thread(lambda: solve(flow, images, tolerance))
        error = np.abs(bits - converged).mean()
        print(f"{solve.__name__}, tolerance {tolerance}: {nfe:.0f} NFE, {seconds:.2f} s, error {error:.4f}", flush=True)
        return bool(error <= WITHIN)

    passes(ours, None)
    for solve, ladder in ((ours, LADDER[4:]), (peer, LADDER)):
        loosest = next(tolerance for tolerance in ladder if passes(solve, tolerance))
        passes(solve, loosest)  # again, for the spread


if __name__ == "__main__":
    main()
