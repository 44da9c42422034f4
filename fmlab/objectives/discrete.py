"""Discrete flow matching (Gat et al., 2024; Campbell et al., 2024), on the mixture path.

At time t each position holds its data token with probability t, and otherwise its source token. The network returns
logits of each position's data token given the other positions, q(x1_i | x_t without i). Bayes' rule adds the evidence
of the position's own token in closed form, so the network need not learn that.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fmlab.paths import broadcast_per_row
from fmlab.runtime.inference import Field

INFILLING_SHARE = 0.25  # of training rows under the uniform source
MIN_SOURCE_SHARE = 1e-6  # keeps t / (1 - t) finite


def sample_mixture_path(t: Tensor, source: Tensor, x1: Tensor, uniform: Tensor) -> Tensor:
    """x_t, for t of shape () or (N,). The other arguments have shape (N, length)."""
    return torch.where(uniform < 1 - broadcast_per_row(t, uniform), source, x1)


def compute_ranks(values: Tensor) -> Tensor:
    return values.argsort(dim=1, stable=True).argsort(dim=1)


def _compute_cross_entropy(logits: Tensor, x1: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), x1.flatten(), reduction="none").view_as(x1)


@dataclass(frozen=True)
class DiscreteObjective(ABC):
    """The cross-entropy of the posterior over the data tokens. Tokens are int64, of shape (N, length)."""

    vocabulary_size: int

    noise_count: ClassVar[int] = 0

    @property
    def t_span(self) -> tuple[float, float]:
        return 0.0, 1.0

    @property
    @abstractmethod
    def extra_tokens(self) -> int:
        """The indices from `vocabulary_size` on that the network's input may hold."""

    @abstractmethod
    def draw_source(self, noise: Tensor) -> Tensor:
        """Source tokens, from standard normal `noise` of the same shape."""

    @abstractmethod
    def estimate_loss(self, net: Field, t: Tensor, x0: Tensor, x1: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_posterior(self, t: Tensor, x: Tensor, logits: Tensor) -> Tensor:
        """p(x1_i | x_t = x), of shape (N, length, vocabulary_size), from the field's `logits`."""

    def mark_observed(self, x: Tensor, is_observed: Tensor) -> Tensor:
        """The field's input, where the tokens under `is_observed` are known to be data."""
        return x

    def choose_network_time(self, t: Tensor, x: Tensor) -> Tensor:
        return t.expand(len(x))

    def field(self, net: Field) -> Field:
        """`(t, x) -> logits`. Guidance is linear in them."""

        def compute_logits(t: Tensor, x: Tensor, **conditions: Tensor) -> Tensor:
            return net(self.choose_network_time(t.float(), x), x.long(), **conditions)

        return compute_logits


class MaskedObjective(DiscreteObjective):
    """The source is a mask token, whose index is `vocabulary_size`."""

    @property
    def extra_tokens(self) -> int:
        return 1

    def draw_source(self, noise: Tensor) -> Tensor:
        return torch.full_like(noise, self.vocabulary_size, dtype=torch.int64)

    def choose_network_time(self, t: Tensor, x: Tensor) -> Tensor:
        """The unmasked share. Given x the posterior does not depend on t, so infilling needs no other training."""
        return (x != self.vocabulary_size).float().mean(1)

    def estimate_loss(self, net: Field, t: Tensor, x0: Tensor, x1: Tensor) -> Tensor:
        """Nats per masked token. Equal weights have the bound's minimum, and reach it sooner than its own do."""
        length = x1.shape[1]
        # Ranks mask 1 to `length` positions with equal probability, so that no row is without a loss.
        x = sample_mixture_path(t, self.draw_source(x0), x1, compute_ranks(x0) / length)
        losses = _compute_cross_entropy(self.field(net)(t, x), x1) * (x == self.vocabulary_size)
        return losses.sum(1) / ((length + 1) / 2)

    def compute_posterior(self, t: Tensor, x: Tensor, logits: Tensor) -> Tensor:
        is_current = x[..., None] == torch.arange(self.vocabulary_size, device=x.device)
        return torch.where(x[..., None] == self.vocabulary_size, logits.softmax(2), is_current)


class UniformObjective(DiscreteObjective):
    """The source is uniform over the vocabulary. An observed token reaches the network as index + vocabulary_size."""

    noise_count = 3

    @property
    def extra_tokens(self) -> int:
        return self.vocabulary_size

    def draw_source(self, noise: Tensor) -> Tensor:
        return (torch.special.ndtr(noise) * self.vocabulary_size).long().clamp(max=self.vocabulary_size - 1)

    def mark_observed(self, x: Tensor, is_observed: Tensor) -> Tensor:
        return x + self.vocabulary_size * is_observed

    def estimate_loss(self, net: Field, t: Tensor, x0: Tensor, x1: Tensor, uniform: Tensor | None = None) -> Tensor:
        """Nats per position. Some rows have observed tokens: a clamped token alone would be read as a noisy one."""
        assert uniform is not None
        x = sample_mixture_path(t, self.draw_source(x0), x1, uniform[:, 0])
        observed_share = uniform[:, 2, :1] / INFILLING_SHARE
        is_observed = (uniform[:, 1] < observed_share) & (observed_share < 1)
        logits = self.field(net)(t, self.mark_observed(torch.where(is_observed, x1, x), is_observed))
        return (_compute_cross_entropy(self._add_own_evidence(t, x, logits), x1) * ~is_observed).mean(1)

    def _add_own_evidence(self, t: Tensor, x: Tensor, logits: Tensor) -> Tensor:
        """p(x_t | x1) is 1 + t V / (1 - t) times larger where x1 = x_t than elsewhere."""
        log_ratio = torch.log1p(t * self.vocabulary_size / (1 - t).clamp(min=MIN_SOURCE_SHARE))
        return logits.scatter_add(2, x[..., None], broadcast_per_row(log_ratio, logits).expand(*x.shape, 1))

    def compute_posterior(self, t: Tensor, x: Tensor, logits: Tensor) -> Tensor:
        return self._add_own_evidence(t, x, logits).softmax(2)


SOURCES: dict[str, type[DiscreteObjective]] = {"masked": MaskedObjective, "uniform": UniformObjective}
"""By the name that `source=` takes. The first is the default."""
