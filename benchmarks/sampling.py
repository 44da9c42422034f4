"""Error against a converged solve, by NFE, beside diffusers' and torchdiffeq's solvers, on noise that no fit saw.

Arguments: a run directory or diffusers model, and the number of samples; then `sweep`, to try all the peers' settings.
"""

import sys
from functools import partial
from itertools import product

import numpy as np
import torch
from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler

import fmlab
from benchmarks.measure import describe_machine, time_call
from fmlab.evaluation.distances import compute_mean_and_error
from fmlab.samplers.plans import Plan
from fmlab.samplers.straight import Straightened

GRIDS = {"even": {}, "Karras": {"use_karras_sigmas": True}, "exponential": {"use_exponential_sigmas": True}}
FLOW_GRIDS = {f"shift {shift}": {"use_flow_sigmas": True, "flow_shift": shift} for shift in (0.5, 1.0, 2.0)}
SCHEDULERS = {"UniPC": UniPCMultistepScheduler, "DPM-Solver++": DPMSolverMultistepScheduler}
BEST = {  # the NFE at which a sweep found each setting to be its solver's best, or a near second
    "UniPC, order 2, even": (10,),
    "UniPC, order 3, Karras": (20,),
    "UniPC, order 3, exponential": (20,),
    "DPM-Solver++, order 2, even": (10,),
    "DPM-Solver++, order 2, Karras": (20,),
    "UniPC, order 3, shift 1.0": (20,),
    "UniPC, order 3, shift 2.0": (10,),
    "DPM-Solver++, order 3, shift 2.0": (10, 20),
}


@torch.no_grad()
def diffusers_sample(
    flow: fmlab.Flow, kind: type, options: dict[str, object], x: torch.Tensor, nfe: int
) -> torch.Tensor:
    if isinstance(flow.path, fmlab.OTPath):
        scheduler = kind(prediction_type="flow_prediction", **options)
    else:
        scheduler = kind(final_sigmas_type="sigma_min", **options)  # its default betas are the DDPM model's
    scheduler.set_timesteps(nfe)
    straight = Straightened(flow.field, flow.path, flow.t_span)
    for timestep, sigma in zip(scheduler.timesteps, scheduler.sigmas.tolist(), strict=False):
        # The network is told each noise level exactly, where diffusers would round it to a whole timestep.
        if isinstance(flow.path, fmlab.OTPath):
            output = -flow.velocity(1 - sigma, x)
        else:
            t = straight.time(1 / (1 + sigma))
            output = flow.path.convert(flow.velocity(t, x), "velocity", "noise", t, x)
        x = scheduler.step(output, timestep, x).prev_sample
    return x


def summary(values: np.ndarray) -> str:
    mean, error = compute_mean_and_error(values)
    return f"{mean:.4f} ± {error:.4f} ({np.median(values):.4f})"


def main() -> None:
    flow, n = fmlab.load(sys.argv[1]), int(sys.argv[2])
    x0 = flow.noise(n, seed=2).to(flow.device)
    errors: dict[str, dict[int, np.ndarray]] = {}

    def solve(plan: Plan) -> torch.Tensor:
        return torch.cat([flow.transport(part, plan).x for part in x0.split(flow.batch_size())])

    def report(name: str, samples: dict[int, torch.Tensor]) -> None:
        errors[name] = {k: (x - converged).flatten(1).square().mean(1).sqrt().cpu().numpy() for k, x in samples.items()}
        print(f"{name:34}", *(f"{nfe}: {summary(e)}" for nfe, e in errors[name].items()), sep="  ", flush=True)

    print(f"{describe_machine()}; RMS errors of {n} samples against a converged solve: mean ± standard error (median)")
    converged = solve(Plan.choose("adaptive", None))
    fits = {nfe: time_call(lambda nfe=nfe: fmlab.Flow.fit_solver(flow, nfe)) for nfe in (10, 5, 11)}
    print("fitting took", ", ".join(f"{seconds:.0f} s for {nfe} NFE" for nfe, (_, seconds) in fits.items()))
    report("fmlab fitted", {nfe: solve(Plan.choose(solver, nfe)) for nfe, (solver, _) in fits.items()})
    report("fmlab multistep", {nfe: solve(Plan.choose("multistep", nfe)) for nfe in (5, 10, 20)})
    sweep = "sweep" in sys.argv
    for solver, budgets in [("midpoint", (10, 20)), ("rk4", (20,)), *[("euler", (10, 20))] * sweep]:
        report(f"torchdiffeq {solver}", {nfe: solve(Plan.choose(solver, nfe)) for nfe in budgets})
    grids = FLOW_GRIDS if isinstance(flow.path, fmlab.OTPath) else GRIDS
    for scheduler, order, grid in product(SCHEDULERS, (2, 3), grids):
        name, options = f"{scheduler}, order {order}, {grid}", grids[grid] | {"solver_order": order}
        if budgets := (10, 20) if sweep else BEST.get(name):
            peer, parts = partial(diffusers_sample, flow, SCHEDULERS[scheduler], options), x0.split(flow.batch_size())
            report(name, {nfe: torch.cat([peer(part, nfe) for part in parts]) for nfe in budgets})
    for nfe in (5, 10):
        peers = {name: rows[2 * nfe] for name, rows in errors.items() if "fmlab" not in name and 2 * nfe in rows}
        best = min(peers, key=lambda name: peers[name].mean())
        paired = errors["fmlab fitted"][nfe] - peers[best]
        print(f"fitted at {nfe} less {best} at {2 * nfe}: {summary(paired)}; nearer for {(paired < 0).sum()} of {n}")


if __name__ == "__main__":
    main()
