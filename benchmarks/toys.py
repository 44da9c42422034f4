"""The default's NLL on a user's own 2-D array, and sample quality at low NFE with coupling and reflow.

Argument: `nll` or `straight`, for one half alone.
"""

import os
import sys

import numpy as np

import fmlab
from benchmarks.measure import describe_machine, time_call_on_one_thread
from fmlab.evaluation import sliced_wasserstein


def likelihoods() -> None:
    board, stretch, offset = fmlab.TOYS["checkerboard"], np.array([3000.0, 0.002]), np.array([-1e6, 7.0])
    fresh = board.sample(20_000, seed=1).numpy()
    points = board.sample(100_000, seed=2).numpy() * stretch + offset
    flow, seconds = time_call_on_one_thread(lambda: fmlab.train(points))
    ours = flow.log_prob(fresh * stretch + offset, tolerance=1e-4, batch_size=2000) + np.log(stretch).sum()
    gaps = board.log_prob(fresh).numpy() - ours
    print(
        f"{seconds:.0f} s, {gaps.mean():.3f} ± {gaps.std() / len(gaps) ** 0.5:.3f} nats above the entropy", flush=True
    )


def straightness() -> None:
    print("sliced Wasserstein distance of 20,000 samples at 2, 4, 8 and 16 NFE")
    for name, toy in fmlab.TOYS.items():
        real, flows = toy.sample(20_000, seed=1), {"plain": fmlab.train(name, steps=3000)}
        flows["OT coupling"] = fmlab.train(name, steps=3000, batch_size=256, coupling="ot")
        flows["reflow"] = fmlab.train(name, steps=3000, reflow=flows["plain"])
        print(f"{name}: real data scores {sliced_wasserstein(real, toy.sample(20_000, seed=2)):.3f}")
        for kind, flow in flows.items():
            by_solver = {
                solver: [
                    sliced_wasserstein(real, flow.sample(20_000, solver=solver, nfe=nfe).x) for nfe in (2, 4, 8, 16)
                ]
                for solver in ("euler", "midpoint", "multistep")
            }
            print(
                f"  {kind:12}",
                {solver: np.round(values, 3).tolist() for solver, values in by_solver.items()},
                flush=True,
            )


if __name__ == "__main__":
    os.environ["FMLAB_QUIET"] = "1"
    print(describe_machine())
    for half in sys.argv[1:] or ["nll", "straight"]:
        {"nll": likelihoods, "straight": straightness}[half]()
