"""Samplers of a discrete flow. A step evaluates the network once, and moves all positions independently."""

import math
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from fmlab.codecs.tokens import ANY_TOKEN
from fmlab.objectives.discrete import DiscreteObjective, MaskedObjective, compute_ranks
from fmlab.runtime.inference import Field
from fmlab.samplers.base import SolveOptions, Solver
from fmlab.samplers.solvers import Solution, SolverError

EXCLUDED_LOGIT = -1e9  # finite, so that adding evidence to it is defined


def draw_categorical(weights: Tensor, noise: Tensor) -> Tensor:
    """Indices into the last axis of the unnormalized `weights`, from one standard normal number each."""
    cumulative = weights.cumsum(-1)
    threshold = torch.special.ndtr(noise).clamp(min=1e-12)[..., None] * cumulative[..., -1:]
    return (cumulative < threshold).sum(-1)


def assign_jump_steps(noise: Tensor, is_free: Tensor, step_count: int) -> Tensor:
    """The step at which each free position is unmasked, and -1 elsewhere: evenly spread, in the order of `noise`.

    Independent jump times would often put two positions in one step even where every position could have its own.
    """
    ranks = compute_ranks(noise.masked_fill(~is_free, torch.inf))
    steps = (2 * ranks + 1) * step_count // (2 * is_free.sum(1, keepdim=True).clamp(min=1))
    return steps.masked_fill(~is_free, -1)


def mix_with_uniform(t: float, probabilities: Tensor, vocabulary_size: int) -> Tensor:
    return t * probabilities + (1 - t) / vocabulary_size


def check_finite(total: Tensor) -> None:
    if not total.isfinite().all():
        raise SolverError("The network's logits are not finite.")


@dataclass(frozen=True)
class Step:
    """One step of a batch, from time `index / count` to `(index + 1) / count`."""

    index: int
    count: int
    objective: DiscreteObjective
    jump_steps: Tensor
    """From `assign_jump_steps`."""

    @property
    def t(self) -> float:
        return self.index / self.count

    @property
    def next_t(self) -> float:
        return (self.index + 1) / self.count


class JumpSolver(Solver, ABC):
    """Subclass it and define `draw_next`."""

    @abstractmethod
    def draw_next(self, step: Step, x: Tensor, logits: Tensor, noise: Tensor) -> Tensor:
        """The tokens after `step`. x and the standard normal `noise` are (N, length); `logits` has a third axis."""

    @torch.no_grad()
    def simulate(
        self, objective: DiscreteObjective, field: Field, x0: Tensor, options: SolveOptions, observed: Tensor | None
    ) -> Solution:
        """From standard normal x0, (N, length), to tokens. `observed` is from `Tokens.encode_observed`."""
        assert options.calls
        observed = torch.full_like(x0, torch.nan) if observed is None else observed
        is_observed = observed >= 0
        excludes_end = observed == ANY_TOKEN
        jump_steps = assign_jump_steps(x0, ~is_observed, options.calls)
        x = torch.where(is_observed, observed.nan_to_num().long(), objective.draw_source(x0))
        states = deque([x], maxlen=None if options.trajectory else 1)
        total = x0.new_zeros(())
        for index in range(options.calls):
            step = Step(index, options.calls, objective, jump_steps)
            logits = field(torch.tensor(step.t, device=x.device), objective.mark_observed(x, is_observed))
            logits = logits.to(x0.dtype, copy=True)
            total += logits.sum()
            logits[..., -1].masked_fill_(excludes_end, EXCLUDED_LOGIT)
            x = torch.where(is_observed, x, self.draw_next(step, x, logits, options.draw_noise(index, x0)))
            states.append(x)
        check_finite(total)
        if not options.trajectory:
            return Solution(x, options.calls)
        times = torch.linspace(0, 1, options.calls + 1, dtype=torch.float64)
        return Solution(x, options.calls, times, torch.stack(list(states)))


@dataclass(frozen=True)
class Jump(JumpSolver):
    """Reverses the process that replaces data tokens by source tokens, exactly for each position alone."""

    def draw_next(self, step: Step, x: Tensor, logits: Tensor, noise: Tensor) -> Tensor:
        if isinstance(step.objective, MaskedObjective):
            return torch.where(step.jump_steps == step.index, draw_categorical(logits.softmax(2), noise), x)
        # Bayes' rule: the prior at next_t, times the chance that noising from next_t to t turns that token into x.
        size = step.objective.vocabulary_size
        is_current = x[..., None] == torch.arange(size, device=x.device)
        prior = mix_with_uniform(step.next_t, logits.softmax(2), size)
        return draw_categorical(prior * mix_with_uniform(step.t / step.next_t, is_current, size), noise)


@dataclass(frozen=True)
class Euler(JumpSolver):
    """Gat et al.'s sampler: positions jump to a draw from their posterior at rate 1 / (1 - t), and all at the end."""

    def draw_next(self, step: Step, x: Tensor, logits: Tensor, noise: Tensor) -> Tensor:
        posterior = step.objective.compute_posterior(logits.new_tensor(step.t), x, logits)
        steps_left = step.count - step.index
        stay_probability = math.exp(-1 / steps_left) if steps_left > 1 else 0.0
        stay_weights = torch.full_like(posterior[..., :1], stay_probability)
        drawn = draw_categorical(torch.cat([(1 - stay_probability) * posterior, stay_weights], 2), noise)
        return torch.where(drawn == step.objective.vocabulary_size, x, drawn)


JUMP_SOLVERS: dict[str, Solver] = {"jump": Jump(), "euler": Euler()}
