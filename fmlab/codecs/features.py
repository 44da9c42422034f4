"""A table or vector as a network's input. Every number has a finite code, however far outside the training range."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fmlab.codecs.base import Codec, as_array
from fmlab.codecs.table import find_column
from fmlab.schema import Schema

MAX_FEATURES = 4096
MAX_KURTOSIS = 6.0  # above it, a few outliers would set the scale


def _list_columns(data: Any) -> list[Any]:
    import pandas as pd

    table = data if hasattr(data, "columns") else pd.DataFrame(as_array(data))
    return [table.iloc[:, index].infer_objects() for index in range(table.shape[1])]


def _to_numbers(column: Any) -> np.ndarray:
    """A date is in nanoseconds."""
    if column.dtype.kind in "mM":
        return np.where(column.isna(), np.nan, column.dt.as_unit("ns").astype("int64"))
    return np.asarray(column.to_numpy(dtype=np.float64, na_value=np.nan))


def _parse_dates(column: Any) -> Any:
    import pandas as pd

    return pd.to_datetime(column, format=None if column.dtype.kind in "fiM" else "ISO8601")


def _to_names(column: Any) -> list[str | None]:
    return [None if is_missing else str(value) for value, is_missing in zip(column, column.isna(), strict=True)]


@dataclass(frozen=True)
class Features(Codec):
    """A number is standardised, and compressed by asinh if its tails are heavy. A category is a one-hot vector."""

    stored_type = "features"
    schema = Schema("shape names centers scales is_compressed categories is_date")

    names: list[str]
    """Empty for an array."""
    centers: list[float]
    scales: list[float]
    is_compressed: list[bool]
    categories: list[list[str]]
    """Empty for a number."""
    is_date: list[bool]

    @staticmethod
    def fit(data: Any) -> "Features":
        columns = _list_columns(data)
        names = [str(column.name) for column in columns] if hasattr(data, "columns") else []
        fitted: list[tuple[float, float, bool, list[str]]] = []
        for column in columns:
            if not column.notna().any():
                raise ValueError(f"Column {column.name!r} of context is empty.")
            if column.dtype.kind not in "biufmM":
                levels = sorted(set(_to_names(column.dropna())))  # type: ignore[type-var]
                if len(levels) > max(len(column) // 2, 10):
                    raise ValueError(f"Column {column.name!r} of context has {len(levels):,} different texts.")
                fitted.append((0.0, 1.0, False, levels))  # type: ignore[arg-type]
                continue
            values = _to_numbers(column.dropna())
            if np.isinf(values).any():
                raise ValueError(f"Column {column.name!r} of context holds infinity.")
            center, scale = values.mean(), values.std() if np.ptp(values) else abs(values[0]) or 1.0
            if is_heavy := bool((((values - center) / scale) ** 4).mean() > MAX_KURTOSIS):
                center = np.median(values)
                scale = 1.4826 * np.median(abs(values - center)) or scale
            fitted.append((float(center), float(scale), is_heavy, []))
        width = sum(len(entry[-1]) or 1 for entry in fitted)
        if not 0 < width <= MAX_FEATURES:
            raise ValueError(f"context has {width:,} numbers and categories a row; it must have 1 to {MAX_FEATURES:,}.")
        centers, scales, is_compressed, categories = map(list, zip(*fitted, strict=True))
        is_date = [column.dtype.kind == "M" for column in columns]
        return Features((width,), names, centers, scales, is_compressed, categories, is_date)

    def pack(self, data: Any) -> np.ndarray:
        if self.names and hasattr(data, "columns"):
            data = data[[find_column(name, data.columns) for name in self.names]]
        if np.ndim(data) != 2 or np.shape(data)[1] != len(self.centers):
            raise ValueError(f"Expected {len(self.centers)} values an observation; got shape {tuple(np.shape(data))}.")
        parts = []
        for index, column in enumerate(_list_columns(data)):
            if categories := self.categories[index]:
                parts.append(self._pack_category(column, categories))
                continue
            if self.is_date[index]:
                column = _parse_dates(column)
            values = (_to_numbers(column) - self.centers[index]) / self.scales[index]
            if np.isinf(values).any():
                raise ValueError(f"Column {column.name!r} holds infinity.")
            parts.append(np.arcsinh(values) if self.is_compressed[index] else values)
        return np.column_stack(parts).astype(np.float32)

    def encode_tensor(self, values: Tensor) -> Tensor:
        standardized = (values - values.new_tensor(self.centers)) / values.new_tensor(self.scales)
        return standardized.asinh().where(values.new_tensor(self.is_compressed).bool(), standardized)

    @staticmethod
    def _pack_category(column: Any, categories: list[str]) -> np.ndarray:
        indices: dict[str | None, int] = {name: index for index, name in enumerate(categories)}
        indices[None] = -1
        names = _to_names(column)
        if unknown := [name for name in names if name not in indices]:
            raise ValueError(f"Column {column.name!r} has {unknown[0]!r}, which is not among {categories[:20]}.")
        codes = np.array([indices[name] for name in names])[:, None]
        return np.where(codes < 0, np.nan, codes == np.arange(len(categories)))

    def decode(self, x: Tensor) -> Any:
        import pandas as pd

        widths = [len(categories) or 1 for categories in self.categories]
        columns: list[Any] = []
        for index, part in enumerate(np.split(as_array(x).astype(np.float64), np.cumsum(widths)[:-1], axis=1)):
            if categories := self.categories[index]:
                columns.append(np.where(np.isnan(part[:, 0]), None, np.array(categories, object)[part.argmax(1)]))  # type: ignore[call-overload]
            else:
                values = np.sinh(part[:, 0]) if self.is_compressed[index] else part[:, 0]
                columns.append(values * self.scales[index] + self.centers[index])
        return pd.DataFrame(dict(zip(self.names, columns, strict=True))) if self.names else np.column_stack(columns)
