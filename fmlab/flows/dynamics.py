"""The interface between a Flow, which batches rows and binds conditions, and the mathematics of one kind of flow."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fmlab.codecs import Codec
from fmlab.runtime.inference import Field
from fmlab.runtime.policy import Task
from fmlab.runtime.randomness import Purpose, draw_rows
from fmlab.samplers.base import Solver
from fmlab.samplers.plans import SOLVERS, Plan
from fmlab.samplers.solvers import Solution

MAX_EXACT_DIVERGENCE_DIM = 32  # each dimension costs one backward pass per evaluation


@dataclass(frozen=True)
class LikelihoodOptions:
    exact: bool | None
    tolerance: float
    seed: int
    rows: np.ndarray
    """The ascending index of each row of the batch."""
    repeat: int
    """Which of the k draws this is."""
    device: torch.device
    dtype: torch.dtype

    def draw(self, purpose: Purpose, shape: tuple[int, ...], repeat: int = 0) -> Tensor:
        """As `draw_rows`, for the batch's rows, on the CPU."""
        first = int(self.rows[0])
        return draw_rows(self.seed, purpose, range(first, int(self.rows[-1]) + 1), shape, repeat)[self.rows - first]

    def draw_probe(self, shape: tuple[int, ...]) -> Tensor | None:
        """None for the exact divergence. The k draws share it, or their mean would favour the luckiest."""
        if math.prod(shape) <= MAX_EXACT_DIVERGENCE_DIM if self.exact is None else self.exact:
            return None
        return (2.0 * (self.draw(Purpose.PROBE, shape) > 0) - 1).to(self.device, self.dtype)


@dataclass(frozen=True)
class Dynamics(ABC):
    """How a field is sampled and scored. Each `field` argument has its conditions bound to the batch."""

    units: Codec
    t_span: tuple[float, float]

    solvers: ClassVar[Mapping[str, Solver]] = SOLVERS
    """By name. The first is the default with `nfe`."""
    converged_solver: ClassVar[str] = "adaptive"
    """The default without `nfe`."""
    evaluation_solver: ClassVar[str | None] = None
    """`evaluate`'s default without `nfe`, if it is another."""

    @property
    def likelihood_metric(self) -> tuple[str, float]:
        """The name under which `evaluate` reports -log_prob, and the nats in one unit of it."""
        return "NLL (nats)", 1.0

    @property
    def row_cost(self) -> int:
        """The memory that one row needs, in values of an ordinary field. It sets the default batch size."""
        return math.prod(self.units.shape)

    @property
    def density_problem(self) -> str | None:
        """Why the flow has no density, if it has none."""
        return None

    def list_budget_solvers(self) -> list[str]:
        return [name for name, solver in self.solvers.items() if solver.evaluations_per_step]

    def choose_plan(
        self, solver: str | Solver | None, nfe: int | None, tolerance: float, cost: int, has_observed: bool = False
    ) -> Plan:
        """Validate a request to sample. `cost` is the network evaluations in one call of the field."""
        default = self.converged_solver if nfe is None else next(iter(self.solvers))
        return Plan.choose(solver or default, nfe, tolerance, cost, self.solvers)

    def choose_task(self, plan: Plan, has_observed: bool) -> Task:
        return plan.task

    def draw_noise(self, seed: int, rows: range, purpose: Purpose = Purpose.NOISE) -> Tensor:
        """What `transport` takes as x0, on the CPU."""
        return draw_rows(seed, purpose, rows, self.units.shape)

    @abstractmethod
    def transport(self, field: Field, x0: Tensor, plan: Plan, observed: Tensor | None) -> Solution:
        """Carry one batch to the data. `observed` is from `Codec.encode_observed`, on x0's device."""

    def predict_data(self, t: Tensor, x: Tensor, output: Tensor) -> Tensor:
        """The final sample that the field's `output` at (t, x) implies, which the explorer shows."""
        return x

    def find_scorable_rows(self, packed: np.ndarray) -> np.ndarray:
        """A mask of shape (N,). The others score NaN."""
        return np.isfinite(packed).all(tuple(range(1, packed.ndim)))

    @abstractmethod
    def compute_log_prob(self, field: Field, packed: Tensor, options: LikelihoodOptions) -> tuple[Tensor, float]:
        """Nats for each of the `packed` rows, in the user's units and on the CPU as they are; and the NFE."""
