"""Tokens: the bound's gap on a Markov chain, and time to quality beside flow_matching's discrete example.

Arguments: any of `markov`, `uniform`, `checkerboard` and `sweep`; by default the first three. Times are CPU seconds on
one thread, and fmlab's include reading the data, previews and checkpoints.
"""

import math
import os
import sys
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fmlab
from benchmarks.measure import describe_machine, time_call_on_one_thread
from benchmarks.tokens_peer import Recipe, compute_pair_distribution, train_peer

STATE_COUNT = 8
CHAIN_LENGTH = 32
TRANSITIONS = np.random.default_rng(0).dirichlet([0.3] * STATE_COUNT, STATE_COUNT)
BOARD_SIDE = 128
IS_ON_BOARD = (torch.arange(BOARD_SIDE)[:, None] // 32 + torch.arange(BOARD_SIDE) // 32) % 2 == 0

EXAMPLE = partial(Recipe, is_masked=False, exponent=2.0, uses_cross_entropy=False)
"""The example's own source, path and loss."""
PEER_RECIPES = [EXAMPLE(3000, 512, 1e-2, 32), Recipe(250, 1024, 2e-2, 32), Recipe(500, 1024, 2e-2, 32)]
SWEEP = [
    *(EXAMPLE(1000, 256, lr, width) for lr, width in ((3e-3, 64), (1e-2, 32), (1e-2, 64), (3e-2, 32))),
    EXAMPLE(1000, 256, 1e-2, 32, is_masked=True),
    *(Recipe(1000, 256, lr, width) for lr, width in ((3e-3, 128), (1e-2, 32), (3e-2, 32), (2e-2, 16))),
]


def draw_chains(count: int, seed: int) -> np.ndarray:
    generator = np.random.default_rng(seed)
    states = [generator.integers(STATE_COUNT, size=count)]
    for _ in range(CHAIN_LENGTH - 1):
        states.append(generator.multinomial(1, TRANSITIONS[states[-1]]).argmax(1))
    return np.stack(states, axis=1)


def report_markov_gap(**settings: Any) -> None:
    train = partial(fmlab.train, draw_chains(50_000, seed=1), modality="tokens", **settings)
    flow, seconds = time_call_on_one_thread(train)
    unseen = draw_chains(500, seed=2)
    exact = np.log(TRANSITIONS[unseen[:, :-1], unseen[:, 1:]]).sum(1) - math.log(STATE_COUNT)
    unit = CHAIN_LENGTH * math.log(2)
    gaps = (exact - flow.log_prob(unseen)) / unit
    print(
        f"Markov chain, {settings or 'defaults'}: {seconds:.0f} s, {gaps.mean():.4f} ± "
        f"{gaps.std() / len(gaps) ** 0.5:.4f} bits a token above the exact {-exact.mean() / unit:.3f}",
        flush=True,
    )


def draw_board(count: int) -> Tensor:
    cells = IS_ON_BOARD.nonzero()
    return cells[torch.randint(len(cells), (count,), generator=torch.Generator().manual_seed(0))]


def report_board(name: object, seconds: float, distribution: Tensor) -> None:
    divergence = -(distribution[IS_ON_BOARD] * IS_ON_BOARD.sum()).log2().mean() / 2
    print(f"Checkerboard, {name}: {seconds:.1f} s, KL {divergence:.4f} bits a token", flush=True)


def report_peer(data: Tensor, recipe: Recipe) -> None:
    net, seconds = time_call_on_one_thread(partial(train_peer, data, BOARD_SIDE, recipe))
    report_board(recipe, seconds, compute_pair_distribution(net, BOARD_SIDE, recipe))


def report_fmlab(data: Tensor, **settings: Any) -> None:
    """The default sampler's exact distribution: the mean over the two orders of unmasking."""
    flow, seconds = time_call_on_one_thread(partial(fmlab.train, data, modality="tokens", **settings))
    joints = []
    for first in (0, 1):
        x = torch.full((BOARD_SIDE + 1, 2), BOARD_SIDE)
        x[:, first] = torch.arange(BOARD_SIDE + 1)
        posterior = flow.velocity(0, x).softmax(2).cpu()
        joints.append(posterior[-1, first, :, None] * posterior[:-1, 1 - first])
    report_board(f"fmlab, {settings}", seconds, (joints[0] + joints[1].T) / 2)


if __name__ == "__main__":
    os.environ["FMLAB_QUIET"] = "1"
    print(describe_machine())
    parts = sys.argv[1:] or ["markov", "uniform", "checkerboard"]
    board = draw_board(10**6)
    # torch's optimizers import its compiler, which neither side should pay for.
    fmlab.train(board[:2000], modality="tokens", steps=1, batch_size=8)
    if "markov" in parts:
        report_markov_gap()
        report_markov_gap(steps=300)
    if "uniform" in parts:
        report_markov_gap(source="uniform")
    if "checkerboard" in parts:
        for steps in (50, 150, 500):
            report_fmlab(board, steps=steps)
    for recipe in PEER_RECIPES * ("checkerboard" in parts) + SWEEP * ("sweep" in parts):
        report_peer(board, recipe)
