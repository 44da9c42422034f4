"""A flow as a `torch.distributions.Distribution`. It solves on a fixed grid, and gradients pass through the solver."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution

from fmlab.conditioning import Context
from fmlab.flows.core import FlowCore
from fmlab.flows.dynamics import MAX_EXACT_DIVERGENCE_DIM
from fmlab.paths import as_time
from fmlab.samplers.likelihood import compute_divergence, compute_level, compute_tau
from fmlab.samplers.runge_kutta import FIXED_STEP, iterate_fixed_steps
from fmlab.samplers.solvers import count_steps
from fmlab.samplers.straight import Straightened


class FlowDistribution(Distribution):
    """Above 32 dimensions `log_prob` is Hutchinson's estimate. Random numbers come from torch's global generator."""

    has_rsample = True
    arg_constraints: dict[str, Any] = {}

    def __init__(self, flow: FlowCore, nfe: int, given: dict[str, Any]) -> None:
        self.flow = flow
        self.dynamics = flow.require_gaussian("to_distribution")
        self.transform = flow.units.to_transform()
        self.step_count = count_steps(nfe, 4, "to_distribution")
        counts = [kind.count_rows(given.get(name)) for name, kind in flow.conditions.items()]
        batch_shape = torch.Size([max(filter(None, counts))] if any(counts) else [])
        self.conditions = flow.parse_conditions(batch_shape.numel(), **given)
        self.context = given["context"]
        event_shape = self.transform(torch.zeros(1, *flow.shape)).shape[1:]
        super().__init__(batch_shape, event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.transform.codomain

    def _bind_field(self, row_count: int) -> Straightened:
        """The conditions repeat along the rows, as `batch_shape` does along a sample's."""
        conditions, kind = self.conditions, self.flow.conditions.get(Context.name)
        if isinstance(kind, Context) and getattr(self.context, "requires_grad", False):
            encoded = kind.encode_differentiably(self.context).expand_as(conditions.values[kind.name])
            conditions = replace(conditions, values=conditions.values | {kind.name: encoded})
        rows = torch.arange(row_count) % self.batch_shape.numel()
        return self.dynamics.straighten(conditions.bind(self.flow.field, rows, self.flow.device))

    def _integrate(self, derivative: Callable[[float, Tensor], Tensor], y: Tensor, span: tuple[float, ...]) -> Tensor:
        levels = np.linspace(compute_level(span[0]), compute_level(span[1]), self.step_count + 1)
        return deque(iterate_fixed_steps(derivative, FIXED_STEP["rk4"], y, compute_tau(levels).tolist()), maxlen=1)[0]

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        row_count = shape.numel() // self.event_shape.numel()
        field = self._bind_field(row_count)
        x0 = self.flow.noise(row_count, int(torch.randint(2**62, ()))).to(self.flow.device, self.flow.dtype)
        y1 = self._integrate(field, (1 - field.span[0]) * x0, field.span)
        return self.transform(y1 * float(field.scale(field.t_span[1]))).reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        self.flow.require_density()
        leading = value.shape[: value.ndim - len(self.event_shape)]
        if value.shape[len(leading) :] != self.event_shape:
            raise ValueError(f"value must end in the event shape {tuple(self.event_shape)}; got {tuple(value.shape)}.")
        shape = torch.broadcast_shapes(leading, self.batch_shape)
        values = value.expand(*shape, *self.event_shape).reshape(-1, *self.event_shape)
        values = values.to(self.flow.device, torch.promote_types(value.dtype, self.flow.dtype))
        is_outside = self.transform.inv(values.detach()).flatten(1).isfinite().all(1).logical_not()
        is_outside &= values.flatten(1).isnan().any(1).logical_not()
        inside = self.transform(values.new_zeros(1, *self.flow.shape))
        values = torch.where(is_outside.reshape(-1, *[1] * len(self.event_shape)), inside, values)
        x1 = self.transform.inv(values)
        log_prob = self._compute_model_log_prob(x1.to(self.flow.dtype)) - self.transform.log_abs_det_jacobian(
            x1, values
        )
        return log_prob.masked_fill(is_outside, -math.inf).reshape(shape)

    def _compute_model_log_prob(self, x1: Tensor) -> Tensor:
        field = self._bind_field(len(x1))
        probe = None if self.flow.dim <= MAX_EXACT_DIVERGENCE_DIM else 2 * torch.randint_like(x1, 2) - 1
        needs_gradients = torch.is_grad_enabled() and (
            x1.requires_grad or getattr(self.context, "requires_grad", False)
        )

        def evaluate_padded(tau: float, padded: Tensor) -> Tensor:
            y = padded[:, :-1].reshape(x1.shape)
            velocity, divergence = compute_divergence(field, as_time(tau), y, probe, differentiable=needs_gradients)
            return torch.cat([velocity.flatten(1), divergence[:, None]], dim=1)

        scale, spread = float(field.scale(field.t_span[1])), 1 - field.span[0]
        padded = self._integrate(evaluate_padded, F.pad(x1.flatten(1) / scale, (0, 1)), field.span[::-1])
        source_log_prob = self.dynamics.compute_source_log_prob(padded[:, :-1].reshape(x1.shape) / spread)
        return source_log_prob + padded[:, -1] - self.flow.dim * math.log(scale * spread)
