"""The dynamics of tables, whose `log_prob` is a function of the row: no step, probe or draw depends on another row."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmlab.flows.dynamics import LikelihoodOptions
from fmlab.flows.gaussian import GaussianDynamics
from fmlab.runtime.inference import Field
from fmlab.runtime.randomness import Purpose, draw_rows
from fmlab.samplers.likelihood import FINEST_NOISE, compute_divergence
from fmlab.samplers.runge_kutta import FIXED_STEP, iterate_fixed_steps
from fmlab.samplers.solvers import MAX_ADAPTIVE_NFE, TOLERANCE, CountedField, check_tolerance, widen_to_float64

MAX_EXACT_COLUMNS = 128
STEP_COUNT = 20  # of rk4, at the default tolerance


@dataclass(frozen=True)
class TableDynamics(GaussianDynamics):
    def find_scorable_rows(self, packed: np.ndarray) -> np.ndarray:
        return ~np.isnan(packed).any(1)

    def compute_log_prob(self, field: Field, packed: Tensor, options: LikelihoodOptions) -> tuple[Tensor, float]:
        is_impossible = packed.isinf().any(1)
        packed = packed.masked_fill(is_impossible[:, None], 0)
        # Integers are scored at the centre of their cell. Further draws are the same for every row.
        u = draw_rows(options.seed, Purpose.DEQUANTISE, range(1), self.units.shape, options.repeat)
        log_prob, nfe = self._compute_possible_log_prob(field, packed, u if options.repeat else 0.5, options)
        return log_prob.masked_fill(is_impossible, -math.inf), nfe

    def _compute_possible_log_prob(
        self, field: Field, packed: Tensor, u: Tensor | float, options: LikelihoodOptions
    ) -> tuple[Tensor, float]:
        x1 = self.units.encode(packed, u).to(options.device, options.dtype)
        x0, change, nfe = self.solve_on_grid(field, x1, torch.ones_like(x1), options)
        return self.compute_source_log_prob(x0) + change + self.units.compute_log_jacobian(packed, u), nfe

    @torch.no_grad()
    def solve_on_grid(
        self, field: Field, x1: Tensor, is_active: Tensor, options: LikelihoodOptions
    ) -> tuple[Tensor, Tensor, int]:
        """As `solve_log_density`, for the active coordinates, with steps that grow with the noise."""
        straight, dim = self.straighten(field), x1.shape[1]
        probe = None
        if not (dim <= MAX_EXACT_COLUMNS if options.exact is None else options.exact):
            probe = draw_rows(options.seed, Purpose.PROBE, range(1), (dim,)).sign().to(x1).expand_as(x1)

        def evaluate_padded(tau: Tensor, padded: Tensor) -> Tensor:
            velocity, divergence = compute_divergence(
                lambda tau, y: is_active * straight(tau, y), tau, padded[:, :-1], probe
            )
            return torch.cat([velocity, divergence[:, None]], dim=1)

        step_count = math.ceil(STEP_COUNT * (TOLERANCE / check_tolerance(options.tolerance)) ** 0.25)
        start, end = (1 + FINEST_NOISE - tau for tau in straight.span)
        taus = (1 + FINEST_NOISE - np.geomspace(end, start, step_count + 1)).tolist()
        scale, spread = float(straight.scale(self.t_span[1])), 1 - straight.span[0]
        counted = CountedField(evaluate_padded, x1, straight.span, "the likelihood", MAX_ADAPTIVE_NFE)
        *_, padded = iterate_fixed_steps(counted, FIXED_STEP["rk4"], F.pad(widen_to_float64(x1) / scale, (0, 1)), taus)
        counted.check_finite()
        padded = padded.cpu()
        return padded[:, :-1] / spread, padded[:, -1] - is_active.sum(1).cpu() * math.log(scale * spread), counted.calls
