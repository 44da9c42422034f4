"""The objective of a table with categories, point masses or missing cells. For any set of given cells,

    p(row | given) = Π_k p(state k | given, earlier states) · p(numbers | given, states)

The states are trained by cross-entropy, and the numbers by the run's Method. Each training row has a random set of
given cells, so one network samples, imputes and scores.

Columns with missing cells form a second stage, which is given all other columns. The first stage then learns from
every row, and stays unbiased when its values decide which cells are missing.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fmlab.codecs.typed_columns import MixedColumns
from fmlab.objectives.cells import Cells
from fmlab.objectives.methods import Method
from fmlab.paths import Time, as_time, expand_time
from fmlab.runtime.inference import Field
from fmlab.runtime.modules import call_in_eval_mode

HIDING_SHARE = 0.06  # of rows, in which up to half of the cells are hidden, so that any can be missing in `log_prob`


@dataclass(frozen=True)
class TableObjective:
    units: MixedColumns
    method: Method
    is_paired: bool = False
    """Whether x0 determines x1, as in reflow."""

    noise_count: ClassVar[int] = 6

    @property
    def t_span(self) -> tuple[float, float]:
        return self.method.t_span

    @cached_property
    def _cells_by_device(self) -> dict[tuple[torch.device, torch.dtype], Cells]:
        return {}

    def get_cells(self, like: Tensor) -> Cells:
        key = (like.device, like.dtype)
        if key not in self._cells_by_device:  # a CUDA graph cannot capture a copy from the host
            self._cells_by_device[key] = Cells(self.units, like)
        return self._cells_by_device[key]

    @cached_property
    def late_share(self) -> float:
        """The share of rows that train the second stage."""
        share = sum(column.has_missing for column in self.units.varying) / len(self.units.varying)
        return share if share in (0, 1) else min(max(share, 0.25), 0.75)

    @cached_property
    def conditional_share(self) -> float:
        """The share of rows with cells given at random. A table with missing cells is more likely to be imputed."""
        return 0.6 if self.late_share == 1 else 0.4 if self.late_share else 0.3

    def _draw_roles(self, cells: Cells, uniform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Masks shaped like a row: the cells given at random, all given cells, and the cells to predict."""
        given_rate, hiding_rate, stage = uniform[:, :3, :1].unbind(1)
        giving, hiding = uniform[:, 3:5, cells.column_indices].unbind(1)
        is_chosen = giving < 1 - given_rate / self.conditional_share
        is_hidden = hiding < (HIDING_SHARE - hiding_rate) / HIDING_SHARE / 2
        is_late_row = stage < self.late_share
        is_given = (is_chosen | (is_late_row & ~cells.is_late)) & ~is_hidden
        return is_chosen | is_hidden, is_given, (is_late_row == cells.is_late) & ~is_given & ~is_hidden

    def estimate_loss(self, net: Field, t: Tensor, x0: Tensor, x1: Tensor, *, uniform: Tensor) -> Tensor:
        """The mean over a row's coordinates of the cross-entropy or the Method's loss; 0 for those not predicted."""
        cells = self.get_cells(x1)
        count = cells.number_count
        is_altered, is_given, is_target = self._draw_roles(cells, uniform)
        numbers, states = cells.split(x1.masked_fill(~(is_given | is_target), torch.nan))
        given_numbers = numbers.masked_fill(~is_given[:, :count], torch.nan)
        loss = torch.zeros_like(x1[:, 0])
        if cells.state_counts:
            output = net(t, given_numbers, states=states, ranks=cells.get_ranks(states), is_given=is_given[:, count:])
            loss = loss - (cells.compute_state_log_probs(output.float(), states) * is_target[:, count:]).sum(1)
        if count:
            is_active = is_target[:, :count] & numbers.isfinite()
            noise, data = x0[:, :count], numbers.nan_to_num()
            if self.is_paired:  # the pairing holds only between whole rows
                fresh = torch.special.ndtri(uniform[:, 5, :count].clamp(1e-7, 1 - 1e-7))
                noise = torch.where(is_altered[:, :count].any(1, keepdim=True), fresh, noise)

            def predict_active(t: Tensor, x: Tensor) -> Tensor:
                prediction = self._predict(net, t, x, given_numbers, states, is_active)
                return torch.where(is_active, prediction, self.method.path.target(self.method.predicts, t, noise, data))

            loss = loss + count * self.method.estimate_loss(predict_active, t, noise, data)
        return loss / x1.shape[1]

    def _predict(self, net: Field, t: Tensor, x: Tensor, given: Tensor, states: Tensor, is_active: Tensor) -> Tensor:
        """What the Method predicts for the active numbers: that of a Gaussian fit, plus the network's correction."""
        cells, path = self.get_cells(x), self.method.path
        alpha, sigma, a, b = (c.to(x).reshape(-1, 1) for c in (*path.schedule(t), *path.row(self.method.predicts, t)))
        std = torch.hypot(alpha, sigma)
        is_given = given.isfinite()
        seen = torch.where(is_active, x / std, given)
        signal = torch.where(is_active, alpha / std, is_given.to(x))
        data, noise = cells.compute_posterior(seen.nan_to_num(), signal, torch.where(is_active, sigma / std, ~is_given))
        features = torch.cat([data, noise, given.nan_to_num(), is_given], dim=1)
        correction = net(
            expand_time(t, x, (len(x),)), seen, states=states, ranks=cells.get_ranks(states), features=features
        )
        return a * data + b * noise + (a * sigma - b * alpha).abs() / std * correction

    def field(self, net: Field) -> Field:
        """`(t, x, given=, states=, is_active=)` is the velocity of the numbers x; without those, x is a whole row.

        With `is_given` or `position`, as for `TableNet`, it is the output for the states, given the numbers x.
        """

        def evaluate_field(
            t: Time,
            x: Tensor,
            states: Tensor | None = None,
            given: Tensor | None = None,
            is_active: Tensor | None = None,
            **inputs: Tensor,
        ) -> Tensor:
            t, cells = as_time(t).reshape(-1), self.get_cells(x)
            call_net = partial(call_in_eval_mode, net, **inputs)
            if states is None:
                states = cells.split(x)[1]
                numbers = x[:, : cells.number_count]
                unknown = torch.full_like(numbers, torch.nan)
                velocity = evaluate_field(t, numbers, states, unknown, cells.find_continuous(states), **inputs)
                return F.pad(velocity, (0, states.shape[1]))
            if given is None or is_active is None:
                return call_net(t, x, states=states, ranks=cells.get_ranks(states)).to(x.dtype)
            prediction = self._predict(call_net, t, x, given, states, is_active)
            return is_active * self.method.path.convert(prediction, self.method.predicts, "velocity", t, x)

        return evaluate_field
