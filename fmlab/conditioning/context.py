"""An observation of any shape, on which the flow is conditional."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmlab.codecs import Codec, as_array, build_codec
from fmlab.conditioning.base import Condition, RealExamples, has_columns
from fmlab.paths import broadcast_per_row
from fmlab.schema import Schema

SCHEMA = Schema("example_ndim columns origin")
DROPOUT = 0.05  # half that of labels, so that the network also sees a context with no label


@dataclass(frozen=True)
class Context(Condition):
    """Values are in the model space of its own codec, with NaN for what is missing or dropped."""

    name = "context"
    is_guiding = True

    units: Codec
    example_ndim: int
    """The axes of one observation in the user's array."""
    columns: list[str]
    """If it is a table."""
    origin: str | None = None
    """The file that holds it, or "columns" if it is part of the data's own table."""

    def describe_values(self) -> str:
        """Its columns, or else its shape."""
        return ", ".join(self.columns) or " x ".join(map(str, self.units.shape))

    def derive(self, examples: RealExamples) -> Tensor:
        if examples.context is None:
            raise ValueError("This flow is conditional on context, and the data has none. Pass context= with it.")
        return self.units.encode(examples.context, 0.5).float()

    def _is_single(self, values: Any) -> bool:
        if isinstance(values, Mapping):
            return not any(np.ndim(value) for value in values.values())
        return np.ndim(values) <= self.example_ndim and not self._is_one_column(values)

    def _is_one_column(self, values: Any) -> bool:
        """A vector holds N observations of one value each, if that is all that an observation has."""
        has_one_value = self.example_ndim == 1 and (len(self.columns) or self.units.shape[0]) == 1
        return has_one_value and np.ndim(values) == 1 and len(values) > 1

    def _to_batch(self, values: Any) -> Any:
        is_row = hasattr(values, "to_frame") and self._is_single(values)  # a pandas Series
        if self.columns and (isinstance(values, Mapping) or is_row):
            import pandas as pd

            return pd.DataFrame([dict(values)] if self._is_single(values) else values)
        if hasattr(values, "columns"):
            return values
        array = as_array(values)[None] if self._is_single(values) else as_array(values)
        return array[:, None] if array.ndim == 1 else array

    def to_record(self) -> dict[str, Any]:
        return {"codec": self.units.to_record(), **SCHEMA.dump(self)}

    @staticmethod
    def from_record(record: dict[str, Any]) -> "Context":
        return Context(build_codec(record["codec"]), **SCHEMA.to_attributes(record))

    def count_rows(self, values: Any) -> int | None:
        return None if self._is_single(values) else len(self._to_batch(values))

    def extract(self, data: Any) -> Any:
        return data if self.origin == "columns" and has_columns(data, self.columns) else None

    def pack(self, values: Any) -> np.ndarray:
        try:
            return self.units.pack(self._to_batch(values))
        except ValueError as error:
            raise ValueError(f"context does not match the one in training. {error}") from error

    def parse(self, values: Any) -> Tensor:
        return self.units.encode(torch.from_numpy(self.pack(values)), 0.5).float()

    def encode_differentiably(self, values: Tensor) -> Tensor:
        """`parse`, keeping the gradient."""
        return self.units.encode_tensor(values.cpu().reshape(-1, *np.shape(self._to_batch(values))[1:])).float()

    def format(self, values: Tensor) -> Any:
        return self.units.decode(values)

    def drop(self, values: Tensor, uniform: Tensor) -> Tensor:
        return values.masked_fill(broadcast_per_row(uniform, values) < DROPOUT, torch.nan)
