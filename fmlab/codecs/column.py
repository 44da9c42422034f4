"""One column of a table: its possible values, and their conversion from and to pandas."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch

from fmlab.codecs.warps import Warp, WarpStack
from fmlab.schema import Schema

type Kind = Literal["number", "date", "duration", "category"]

MAX_DECIMALS = 6
SUPPORT_SCORES = torch.tensor([[-4.0], [4.0]], dtype=torch.float64)
COLUMN_SCHEMA = Schema("name kind dtype levels counts step anchor has_missing date_format categories is_ordered")
WARP_SCHEMA = Schema("origin scale span median slopes tail_growth")


def to_json_value(value: Any) -> Any:
    """A name or a category as a run stores it."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if isinstance(value, int | float | str) else str(value)


def read_numbers(cells: Any, kind: Kind) -> np.ndarray:
    """A Series as float64, with NaN for a missing or infinite value. Dates and durations are in seconds."""
    import pandas as pd

    try:
        if kind == "date":
            cells = pd.to_datetime(cells, utc=True, format="ISO8601") - pd.Timestamp(0, tz="UTC").as_unit("s")
        if kind in ("date", "duration"):
            cells = pd.to_timedelta(cells) / pd.Timedelta(1, "s").as_unit("s")
        values = cells.to_numpy(dtype=np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Column {cells.name!r} must hold {kind}s: {str(error).splitlines()[0]}") from error
    return np.where(np.isfinite(values), values, np.nan)


@dataclass(frozen=True)
class Column:
    """A cell is one of the `levels` or, if there is a `warp`, any other number. Its state says which."""

    name: Any
    kind: Kind
    dtype: str
    levels: list[Any] = field(default_factory=list)
    """Categories, or the numbers with a point mass, ascending."""
    counts: list[int] = field(default_factory=list)
    """The rows in each state. The state after the levels is "any other number"."""
    warp: Warp | None = None
    step: float = 0.0
    """If positive, the numbers are `anchor` plus multiples of it."""
    anchor: float = 0.0
    has_missing: bool = False
    date_format: str | None = None
    """For dates that are strings, or "object" for `datetime.date` objects."""
    categories: list[Any] | None = None
    """Those of a categorical dtype, used or not."""
    is_ordered: bool = False

    @property
    def state_count(self) -> int:
        return len(self.levels) + (self.warp is not None)

    @property
    def level_values(self) -> np.ndarray:
        """The `levels` as `read` gives them."""
        return np.array(range(len(self.levels)) if self.kind == "category" else self.levels, dtype=np.float64)

    @property
    def is_constant(self) -> bool:
        return self.warp is None and len(self.levels) == 1

    @property
    def is_integer(self) -> bool:
        """If so, its score is a probability and not a density."""
        return self.step >= 1 and float(self.step).is_integer() and float(self.anchor).is_integer()

    def read(self, cells: Any) -> np.ndarray:
        """A Series as numbers, or as indices into `levels`, where `len(levels)` is an unseen one. NaN is missing."""
        if self.kind != "category":
            values = read_numbers(cells, self.kind)
            return values.astype(np.float32).astype(np.float64) if self.dtype.lower() == "float32" else values
        codes, distinct = cells.factorize()
        indices = {level: index for index, level in enumerate(self.levels)}
        found = [indices.get(to_json_value(value), len(indices)) for value in distinct]
        return np.array([*found, np.nan])[codes]

    def find_states(self, values: np.ndarray, *, nearest: bool = False) -> np.ndarray:
        """For values from `read`. An unseen number gets `len(levels)`, or the `nearest` level if there is no warp."""
        if self.kind == "category":
            return values
        levels = np.array(self.levels)
        states = np.searchsorted((levels[1:] + levels[:-1]) / 2, values)
        if self.warp or not nearest:
            is_level = np.isclose(np.append(levels, np.nan)[states], values, rtol=1e-14, atol=0)
            states = np.where(is_level, states, len(levels))
        return np.where(np.isnan(values), np.nan, states)

    def round_to_grid(self, values: np.ndarray) -> np.ndarray:
        if not self.step:
            return values
        rounded = self.anchor + self.step * np.round((values - self.anchor) / self.step)
        rounded = rounded if self.is_integer else rounded.round(MAX_DECIMALS)
        return np.where(np.isin(values, self.levels), values, rounded)

    def estimate(self, draws: np.ndarray) -> np.ndarray:
        """From values of shape (draws, N): the most frequent category, or a possible value near the mean."""
        from scipy.stats import mode

        if self.kind == "category":
            return np.asarray(mode(draws).mode)
        mean = draws.mean(0)
        if self.warp is None:
            return self.level_values[self.find_states(mean, nearest=True).astype(int)]
        # The mean of a point mass and other values may lie outside the bounds of the latter.
        low, high = WarpStack([self.warp], torch.empty(0).double()).to_values(SUPPORT_SCORES).ravel().tolist()
        nearest_draw = np.take_along_axis(draws, abs(draws - mean).argmin(0)[None], axis=0)[0]
        return np.where((low <= mean) & (mean <= high), self.round_to_grid(mean), nearest_draw)

    def write(self, values: np.ndarray) -> Any:
        """The inverse of `read`. A dtype that cannot hold NaN is used only if no value is missing."""
        import pandas as pd

        is_missing = np.isnan(values)
        dtype = pd.api.types.pandas_dtype(self.dtype)
        if self.kind == "category":
            indices = np.where(is_missing, len(self.levels), values).astype(int)
            cells = pd.Series(np.array([*self.levels, None], dtype=object)[indices], dtype=object)
            if self.categories is not None:
                dtype = pd.CategoricalDtype(self.categories, self.is_ordered)
        elif self.kind == "number":
            if dtype.kind in "iu":  # a cast would wrap around, and the largest int64 is no float64
                limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
                values = values.round().clip(limits.min, np.nextafter(limits.max + 1.0, 0) // 1)
            cells = pd.Series(values)
        else:
            cells = self._write_times(values, dtype)
        cannot_hold_missing = isinstance(dtype, np.dtype) and dtype.kind in "iub"
        return cells if cannot_hold_missing and is_missing.any() else cells.astype(dtype)

    def _write_times(self, seconds: np.ndarray, dtype: Any) -> Any:
        import pandas as pd

        limit = 9e9 if "[ns" in self.dtype else 6e10  # the range of the dtype, and of four-digit years
        cells = pd.Series((1e6 * seconds.clip(-limit, limit)).round().astype("timedelta64[us]"))
        if self.kind == "duration":
            return cells
        cells = cells + pd.Timestamp(0).as_unit("us")
        if self.date_format:
            return cells.dt.date if self.date_format == "object" else cells.dt.strftime(self.date_format)
        return cells.dt.tz_localize("UTC") if isinstance(dtype, pd.DatetimeTZDtype) else cells

    def format_value(self, value: float) -> str:
        """One value from `read`, for a summary or an axis."""
        if self.kind == "number":
            return f"{value:g}"
        return str(self.write(np.array([value], float))[0]).removesuffix(" 00:00:00")

    def to_record(self) -> dict[str, Any]:
        return COLUMN_SCHEMA.dump(self) | {"warp": self.warp and WARP_SCHEMA.dump(self.warp)}


def build_column(record: dict[str, Any]) -> Column:
    """The inverse of `Column.to_record`."""
    column = Column(**COLUMN_SCHEMA.to_attributes(record))
    return replace(column, warp=record["warp"] and Warp(**WARP_SCHEMA.to_attributes(record["warp"])))
