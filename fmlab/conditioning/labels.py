"""Class labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmlab.codecs import as_array, find_column
from fmlab.conditioning.base import Condition, RealExamples, has_columns

DROPOUT = 0.1  # teaches the unconditional flow that guidance needs


@dataclass(frozen=True)
class Labels(Condition):
    """Values are indices into `classes`. The index len(classes) means any class."""

    name = "labels"
    is_optional = True
    is_guiding = True

    classes: list[Any]
    column: Any = None
    """Of a table."""

    def derive(self, examples: RealExamples) -> Tensor:
        return examples.class_indices.masked_fill(examples.class_indices < 0, len(self.classes))

    def extract(self, data: Any) -> Any:
        if self.column is None or not has_columns(data, [self.column]):
            return None
        column = data[find_column(self.column, data.columns)]
        names = [name if isinstance(name, int | float | str) else str(name) for name in column.tolist()]
        return [None if is_missing else name for name, is_missing in zip(names, column.isna(), strict=True)]

    def parse(self, labels: Any) -> Tensor:
        """A label is a class or, where classes are names, its index. None is any class."""
        classes = self.classes
        lookup: dict[Any, int] = {name: index for index, name in enumerate(classes)}
        if all(isinstance(name, str) for name in classes):
            lookup |= {index: index for index in range(len(classes))}
        lookup[None] = len(classes)
        values = (np.array(labels, dtype=object) if isinstance(labels, list) else as_array(labels)).reshape(-1).tolist()
        if unknown := [value for value in values if value not in lookup]:
            shown = ", ".join(map(repr, classes[:20])) + (", …" if len(classes) > 20 else "")
            raise ValueError(f"Unknown class {unknown[0]!r}; this flow has {shown}.")
        return torch.tensor([lookup[value] for value in values], dtype=torch.int64)

    def format(self, values: Tensor) -> list[Any]:
        names = [*self.classes, None]
        return [names[index] for index in values.tolist()]

    def drop(self, values: Tensor, uniform: Tensor) -> Tensor:
        return values.masked_fill(uniform < DROPOUT, len(self.classes))
