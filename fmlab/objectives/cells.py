"""What the model of a mixed table knows from its codec alone: how a row divides into cells, and two simple priors."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmlab.codecs.typed_columns import MixedColumns

MAX_FULL_COVARIANCE_DIM = 64  # each row and evaluation factorises a matrix of this size
JITTER = 1e-4


class Cells:
    """Constants on the device, and in the dtype, of `like`. A row has D numbers and then K states."""

    def __init__(self, units: MixedColumns, like: Tensor) -> None:
        from scipy.special import ndtri

        columns = [*units.warped, *units.discrete]
        names = [column.name for column in columns]
        self.number_count = len(units.warped)
        self.state_counts = [column.state_count for column in units.discrete]
        self.state_mean, self.state_std = map(like.new_tensor, units.state_scaling)
        self.column_indices = torch.tensor([names.index(name) for name in names], device=like.device)
        """For each coordinate, the first one of its column."""
        self.is_late = torch.tensor([column.has_missing for column in columns], device=like.device)
        """For each coordinate, whether it is in the second stage."""
        discrete_names = names[self.number_count :]
        positions = [discrete_names.index(column.name) if column.levels else -1 for column in units.warped]
        self.state_indices = torch.tensor(positions, device=like.device).long()
        self.level_counts = like.new_tensor([len(column.levels) for column in units.warped])

        shares = [np.array(column.counts) / sum(column.counts) for column in units.discrete]
        ranks = [
            ndtri(share.cumsum() - share / 2) * (column.kind != "category" and column.warp is None)
            for column, share in zip(units.discrete, shares, strict=True)
        ]
        self.log_shares = [like.new_tensor(np.log(share)) for share in shares]
        self.rank_powers = [like.new_tensor(np.array([rank, rank**2 / 2])) for rank in ranks]
        self.ranks = like.new_tensor(np.concatenate([[], *ranks]))
        self.offsets = like.new_tensor(np.cumsum([0, *self.state_counts])[:-1])

        unwhiten = np.linalg.inv(np.reshape(units.whiten, (self.number_count,) * 2))
        self.mean = like.new_tensor(units.mean)
        self.covariance = like.new_tensor(unwhiten.T @ unwhiten)

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers, with NaN for a missing cell or a point mass, and the states, with NaN for a missing cell."""
        states = self._round_states(rows).clamp(min=0).masked_fill(self.find_unseen(rows), torch.nan)
        return rows[:, : self.number_count].masked_fill(~self.find_continuous(states), torch.nan), states

    def _round_states(self, rows: Tensor) -> Tensor:
        return (self.state_mean + self.state_std * rows[:, self.number_count :]).round()

    def find_unseen(self, rows: Tensor) -> Tensor:
        """(N, K): the cells whose category training did not have. `split` treats them as missing."""
        return self._round_states(rows) > 2 * self.state_mean

    def find_continuous(self, states: Tensor) -> Tensor:
        """(N, D): whether each cell is known not to be a point mass."""
        return F.pad(states, (0, 1))[:, self.state_indices] >= self.level_counts

    def join(self, numbers: Tensor, states: Tensor) -> Tensor:
        return torch.cat([numbers, (states - self.state_mean) / self.state_std], dim=1)

    def get_ranks(self, states: Tensor) -> Tensor:
        return self.ranks[(states.nan_to_num() + self.offsets).long()] * states.isfinite()

    def split_logits(self, output: Tensor) -> list[Tensor]:
        return list(output.split([count + 2 for count in self.state_counts], dim=1))

    def compute_log_probs(self, position: int, logits: Tensor) -> Tensor:
        """Of a column's states: its frequencies, tilted by a logit for each state and a quadratic in their rank."""
        tilts = logits[:, :-2] + logits[:, -2:] @ self.rank_powers[position]
        return (self.log_shares[position] + tilts).log_softmax(1)

    def compute_state_log_probs(self, output: Tensor, states: Tensor) -> Tensor:
        """(N, K), with 0 where a state is NaN."""
        indices = states.nan_to_num().long().split(1, dim=1)
        parts = [
            self.compute_log_probs(k, logits).gather(1, indices[k])
            for k, logits in enumerate(self.split_logits(output))
        ]
        return torch.cat(parts, dim=1) * states.isfinite()

    def compute_posterior(self, seen: Tensor, signal: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The means of x1 and x0 under the Gaussian fit, given `seen` = signal x1 + noise x0. All are (N, D)."""
        residual = seen - signal * self.mean
        noise_variance = noise**2 + JITTER * signal**2
        if self.number_count > MAX_FULL_COVARIANCE_DIM:
            variance = self.covariance.diagonal()
            weights = residual / (signal**2 * variance + noise_variance)
            return self.mean + variance * signal * weights, noise * weights
        total = signal[:, :, None] * self.covariance * signal[:, None] + torch.diag_embed(noise_variance)
        factor = torch.linalg.cholesky_ex(total).L
        whitened = torch.linalg.solve_triangular(factor, residual[..., None], upper=False)
        weights = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)[..., 0]
        return self.mean + (signal * weights) @ self.covariance + JITTER * signal * weights, noise * weights
