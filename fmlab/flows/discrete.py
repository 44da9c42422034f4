"""Flows of tokens: a Markov chain in place of an ODE, and a lower bound in place of a density."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fmlab.codecs.tokens import Tokens
from fmlab.flows.dynamics import Dynamics, LikelihoodOptions
from fmlab.objectives.discrete import DiscreteObjective, MaskedObjective, sample_mixture_path
from fmlab.runtime.inference import Field
from fmlab.runtime.randomness import Purpose
from fmlab.samplers.base import Solver
from fmlab.samplers.jump import JUMP_SOLVERS, JumpSolver, assign_jump_steps, check_finite, mix_with_uniform
from fmlab.samplers.plans import Plan
from fmlab.samplers.solvers import Solution

MAX_DEFAULT_STEPS = 128  # the error per token depends on the steps, and hardly on the length
LOGITS_PER_VALUE = 64  # about the activations that a network keeps for one value


def _select_tokens(values: Tensor, tokens: Tensor) -> Tensor:
    return values.gather(2, tokens[..., None])[..., 0]


@dataclass(frozen=True)
class DiscreteDynamics(Dynamics):
    """The field returns the logits that `DiscreteObjective` defines."""

    units: Tokens
    objective: DiscreteObjective

    solvers = JUMP_SOLVERS
    converged_solver = "jump"

    @property
    def default_step_count(self) -> int:
        """Under the masked source, one step per position has no discretization error."""
        is_masked = isinstance(self.objective, MaskedObjective)
        return min(self.units.shape[0], MAX_DEFAULT_STEPS) if is_masked else MAX_DEFAULT_STEPS

    @property
    def row_cost(self) -> int:
        return self.units.shape[0] * math.ceil(self.units.vocabulary_size / LOGITS_PER_VALUE)

    @property
    def likelihood_metric(self) -> tuple[str, float]:
        if self.units.is_padded:  # no one length converts nats per sequence to bits per token
            return "NLL upper bound (nats)", 1.0
        return "bits/token upper bound", self.units.shape[0] * math.log(2)

    def choose_plan(
        self, solver: str | Solver | None, nfe: int | None, tolerance: float, cost: int, has_observed: bool = False
    ) -> Plan:
        if isinstance(solver, Solver) and not isinstance(solver, JumpSolver):
            raise ValueError(f"{type(solver).__name__} solves an ODE. Tokens need {' or '.join(self.solvers)}.")
        return super().choose_plan(solver, self.default_step_count * cost if nfe is None else nfe, tolerance, cost)

    def transport(self, field: Field, x0: Tensor, plan: Plan, observed: Tensor | None) -> Solution:
        assert isinstance(plan.solver, JumpSolver)
        return plan.solver.simulate(self.objective, field, x0, plan, observed)

    def predict_data(self, t: Tensor, x: Tensor, output: Tensor) -> Tensor:
        return self.objective.compute_posterior(t, x, output).argmax(2)

    @torch.no_grad()
    def compute_log_prob(self, field: Field, packed: Tensor, options: LikelihoodOptions) -> tuple[Tensor, float]:
        """log p(trajectory) - log q(trajectory | x1), for a trajectory that the noising process q draws.

        Its exponential is unbiased for the default sampler's p(x1), so its mean is a lower bound on log p(x1), and
        averaging k exponentials tightens it. For the exact posterior every trajectory gives about the same value.
        """
        if options.exact:
            raise ValueError("exact=True has no meaning for tokens: log_prob is a lower bound. A larger k tightens it.")
        is_masked = isinstance(self.objective, MaskedObjective)
        compute_terms = self._score_unmasking if is_masked else self._score_denoising
        log_prob = compute_terms(field, packed.long().to(options.device), options).cpu().double().sum(1)
        check_finite(log_prob)
        return log_prob, self.default_step_count

    def _score_unmasking(self, field: Field, x1: Tensor, options: LikelihoodOptions) -> Tensor:
        """The chain rule, in a random order of the positions."""
        step_count = self.default_step_count
        noise = options.draw(Purpose.PROBE, self.units.shape, options.repeat).to(x1.device)
        jump_steps = assign_jump_steps(noise, torch.ones_like(x1, dtype=torch.bool), step_count)
        terms = torch.zeros_like(noise)
        for index in range(step_count):
            x = torch.where(jump_steps < index, x1, self.objective.draw_source(noise))
            log_probs = field(noise.new_tensor(index / step_count), x).log_softmax(2)
            terms = torch.where(jump_steps == index, _select_tokens(log_probs, x1), terms)
        return terms

    def _score_denoising(self, field: Field, x1: Tensor, options: LikelihoodOptions) -> Tensor:
        """By `Jump`'s formula, a step's ratio to the noising step is p(x at next_t) / p(x at t), given the others."""
        step_count = self.default_step_count
        size = self.objective.vocabulary_size
        terms = torch.full(x1.shape, -math.log(size), device=x1.device)
        next_x = x1
        for index in reversed(range(step_count)):
            t = index / step_count
            next_t = (index + 1) / step_count
            draws = options.draw(Purpose.PROBE, (2, *self.units.shape), options.repeat * step_count + index)
            source_noise, jump_noise = draws.to(x1.device).unbind(1)
            source = self.objective.draw_source(source_noise)
            x = sample_mixture_path(terms.new_tensor(t / next_t), source, next_x, torch.special.ndtr(jump_noise))
            log_probs = field(terms.new_tensor(t), x).log_softmax(2)
            next_log_prob = _select_tokens(log_probs, next_x)
            terms += next_log_prob if next_t == 1 else mix_with_uniform(next_t, next_log_prob.exp(), size).log()
            terms -= mix_with_uniform(t, _select_tokens(log_probs, x).exp(), size).log()
            next_x = x
        return terms
