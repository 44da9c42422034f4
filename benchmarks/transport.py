"""The 2-D transport tasks of Tong et al. (2023): fmlab's defaults beside torchcfm's OT-CFM, as in its tutorial."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import ot
import torch
from sklearn.datasets import make_moons, make_s_curve
from torch import Tensor
from torchcfm import ExactOptimalTransportConditionalFlowMatcher
from torchcfm.models import MLP

import fmlab
from benchmarks.measure import time_call_on_one_thread

TRAINING_ROWS = 10_000
TEST_ROWS = 3000
PEER_STEPS = (500, 1000, 2000, 5000, 10_000, 20_000)

type Field = Callable[[float, Tensor], Tensor]


def draw_points(name: str, count: int, seed: int) -> Tensor:
    random = np.random.default_rng(seed)
    if name == "moons":
        points = 3 * make_moons(count, noise=0.1, random_state=seed)[0] - 1
    elif name == "scurve":
        points = 1.5 * make_s_curve(count, noise=0.05, random_state=seed)[0][:, ::2]
    elif name == "8gaussians":
        angles = np.pi / 4 * (np.arange(count) % 8)
        points = 5 * np.column_stack([np.cos(angles), np.sin(angles)]) + 0.1**0.25 * random.normal(size=(count, 2))
    else:
        points = random.normal(size=(count, 2))
    return torch.tensor(points, dtype=torch.float32)


TASKS = {
    f"{start}-{end}": (start, end)
    for start, end in [("normal", "8gaussians"), ("8gaussians", "moons"), ("normal", "moons"), ("normal", "scurve")]
}


def compute_squared_w2(first: Tensor, second: Tensor) -> float:
    return float(ot.emd2([], [], torch.cdist(first, second).square().double().numpy(), numItermax=10**7))


def score_trajectory(trajectory: Tensor, target: Tensor, optimal_energy: float) -> str:
    """W2 from the target, and the path energy's relative distance from the optimum."""
    energy = float(trajectory.diff(dim=0).square().sum((0, 2)).mean()) * (len(trajectory) - 1)
    return f"W2 {compute_squared_w2(trajectory[-1], target) ** 0.5:.3f}, NPE {abs(energy / optimal_energy - 1):.4f}"


def train_peer(source: Tensor, target: Tensor, step_counts: list[int]) -> Iterator[Field]:
    """The field after each number of steps."""
    torch.manual_seed(0)
    net, matcher = MLP(2, time_varying=True), ExactOptimalTransportConditionalFlowMatcher(sigma=0.1)
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(1, step_counts[-1] + 1):
        x0, x1 = (rows[torch.randint(len(rows), (256,))] for rows in (source, target))
        t, x, velocity = matcher.sample_location_and_conditional_flow(x0, x1)
        optimizer.zero_grad()
        (net(torch.cat([x, t[:, None]], 1)) - velocity).square().mean().backward()
        optimizer.step()
        if step in step_counts:
            yield lambda t, x: net(torch.cat([x, torch.full_like(x[:, :1], float(t))], 1))


def report_task(name: str, peer_steps: int) -> None:
    source, target = (draw_points(kind, TRAINING_ROWS, seed) for seed, kind in enumerate(TASKS[name]))
    x0, x1 = (draw_points(kind, TEST_ROWS, seed) for seed, kind in enumerate(TASKS[name], 2))
    score = partial(score_trajectory, target=x1, optimal_energy=compute_squared_w2(x0, x1))
    print(f"{name}: real data W2 {compute_squared_w2(draw_points(TASKS[name][1], TEST_ROWS, 4), x1) ** 0.5:.3f}")
    solve = partial(fmlab.solve, solver="midpoint", nfe=100, trajectory=True)
    flow, seconds = time_call_on_one_thread(lambda: fmlab.train(target, source=source, coupling="ot"))
    to_user = flow.units.to_transform()
    states = solve(flow.field, to_user.inv(x0)).trajectory
    print(f"  fmlab, {flow.step} steps, {seconds:.1f} s: {score(to_user(states))}", flush=True)
    step_counts = [count for count in PEER_STEPS if count <= peer_steps]
    fields, total_seconds = train_peer(source, target, step_counts), 0.0
    for count in step_counts:
        field, seconds = time_call_on_one_thread(partial(next, fields))
        total_seconds += seconds
        print(f"  torchcfm, {count} steps, {total_seconds:.1f} s: {score(solve(field, x0).trajectory)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--peer-steps", type=int, default=PEER_STEPS[-1])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(FMLAB_HOME=directory, FMLAB_QUIET="1")
        fmlab.train("moons", steps=1, coupling="ot")  # so that imports are not timed
        for name in arguments.tasks:
            report_task(name, arguments.peer_steps)


if __name__ == "__main__":
    main()
