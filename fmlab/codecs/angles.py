"""Latitude and longitude as unit vectors, and angles as points of a torus."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fmlab.codecs.base import Codec, as_array
from fmlab.codecs.table import find_column
from fmlab.manifold_pictures import Chart, FlatTorus, Globe, draw_charts, fit_globe
from fmlab.manifolds import Manifold, Sphere, Torus, convert_to_degrees, convert_to_unit_vectors
from fmlab.schema import Schema

COLUMN_WORDS = {"latitude": {"lat", "latitude"}, "longitude": {"lon", "long", "lng", "longitude"}}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
MAX_ANGLES = 256
MAX_RADIANS = 2 * math.tau  # admits every convention shifted by one turn, and hardly any data in degrees


def _has_column_names(data: Any) -> bool:
    """A file without a header has the columns 0, 1, ..."""
    return hasattr(data, "columns") and list(map(str, data.columns)) != list(map(str, range(data.shape[1])))


def _read_matrix(data: Any) -> np.ndarray:
    try:
        if hasattr(data, "columns"):
            return np.array(data.to_numpy(dtype=np.float64, na_value=np.nan))
        return as_array(data).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        source = f"The columns {list(data.columns)}" if hasattr(data, "columns") else "The array"
        raise ValueError(f"{source} must hold real numbers only: {error}") from error


def _check_range(name: str, values: np.ndarray, limit: float, advice: str) -> None:
    if len(rows := np.flatnonzero(abs(values) > limit)):
        raise ValueError(f"{name} must be within ±{limit:.4g}, but row {rows[0]} holds {values[rows[0]]:g}. {advice}")


def _choose_start(values: np.ndarray, half_turn: float) -> float:
    """The lower end of the convention that `values` follow: 0 to a full turn, or else centred on 0."""
    return 0.0 if (values > half_turn * (1 + 1e-6)).any() and not (values < 0).any() else -half_turn


@dataclass(frozen=True)
class ManifoldCodec(Codec):
    """Packed rows are points of `manifold`, so densities need no Jacobian. A row with a missing value packs to NaN."""

    schema = Schema("shape names starts resolution label")
    manifold: ClassVar[Manifold]

    names: list[str] | None
    """The DataFrame's modelled columns, in its own order. None for an array."""
    starts: list[float]
    """For each periodic column, the lower end of the turn in which samples lie."""
    resolution: float = 0.01
    """In radians: the smallest feature that the training data can determine."""
    label: str | None = None
    """The column that holds class labels, if any."""

    @classmethod
    @abstractmethod
    def fit(cls, data: Any) -> Self:
        """The columns and conventions of `data`, a DataFrame."""

    @abstractmethod
    def read_values(self, data: Any) -> np.ndarray:
        """The validated values of the modelled columns, of shape (N, columns), in the user's units."""

    @abstractmethod
    def convert_to_points(self, values: Tensor) -> Tensor:
        """The result of `read_values` as points of `manifold`."""

    @abstractmethod
    def describe_values(self, values: np.ndarray) -> str:
        """How the result of `read_values` was interpreted, for a run's summary."""

    @property
    @abstractmethod
    def charts(self) -> list[Chart]:
        """The views in which it draws."""

    def pack(self, data: Any) -> np.ndarray:
        points = self.convert_to_points(torch.from_numpy(self.read_values(data)))
        return points.masked_fill(points.isnan().any(1, keepdim=True), torch.nan).float().numpy()

    def _join_columns(self, values: np.ndarray) -> Any:
        if self.names is None:
            return values
        import pandas as pd

        return pd.DataFrame(values, columns=self.names)

    def decode_batches(self, batches: Iterable[Tensor], labels: list[Any] | None) -> Any:
        table = super().decode_batches(batches, labels)
        if self.names and self.label is not None and labels is not None:
            table[self.label] = labels
        return table

    def encode_observed(self, observed: Any, mask: Any) -> Tensor:
        raise ValueError(
            f"observed needs the score, which a flow on a {self.modality} does not have. "
            "Train with context= for the columns that will be known."
        )

    @property
    def file_suffix(self) -> str:
        return "csv" if self.names else "npy"

    def draw(self, data: Any, columns: int | None = None, width: int = 640) -> Image.Image:
        if self.shape == (1,):
            return super().draw(data)
        points = self.pack(data)
        return draw_charts(self.charts, [chart.estimate_density(points) for chart in self.charts])


def _find_coordinate(coordinate: str, columns: Iterable[Any]) -> Any:
    """The one column whose name is, or else contains, a word for "latitude" or for "longitude"."""
    words = {column: {word.lower() for word in WORD.findall(str(column))} for column in columns}
    partial_matches = [column for column in words if words[column] & COLUMN_WORDS[coordinate]]
    matches = [column for column in partial_matches if len(words[column]) == 1] or partial_matches
    if len(matches) != 1:
        raise ValueError(
            f"modality='sphere' needs one {coordinate} column, but found {matches or 'none'} among {list(words)}. "
            "Name the columns 'latitude' and 'longitude', or pass an array in that order."
        )
    return matches[0]


@dataclass(frozen=True)
class SphereCoordinates(ManifoldCodec):
    """Latitude and longitude in degrees. In an array, latitude is column 0."""

    stored_type = "sphere"
    modality = "sphere"
    noun = "locations"
    manifold = Sphere()
    schema = Schema("shape names starts resolution label view")

    view: list[float] = field(default_factory=lambda: [0.0, 0.0, 1.0])
    """The arguments of the `Globe` that shows the training data best."""

    @classmethod
    def fit(cls, data: Any) -> Self:
        names = None
        if _has_column_names(data):
            found = [_find_coordinate(coordinate, data.columns) for coordinate in COLUMN_WORDS]
            if found[0] == found[1]:
                raise ValueError(f"Split the column {found[0]!r} into one for latitude and one for longitude.")
            names = [str(column) for column in data.columns if column in found]
        codec = cls((3,), names, [-180.0])
        values = codec.read_values(data)
        values = values[np.isfinite(values).all(1)]
        if not len(values):
            return codec
        globe = fit_globe(codec.convert_to_points(torch.from_numpy(values)).numpy())
        view = [globe.latitude, globe.longitude, globe.radius]
        return replace(codec, starts=[_choose_start(values[:, 1], 180.0)], view=view)

    @property
    def _column_order(self) -> list[int]:
        """Swaps the user's columns to (latitude, longitude), and back."""
        return [1, 0] if self.names and _find_coordinate("latitude", self.names) == self.names[1] else [0, 1]

    def read_values(self, data: Any) -> np.ndarray:
        """Validated (latitude, longitude), of shape (N, 2). Named columns are found in any order."""
        if _has_column_names(data):
            candidates = self.names if self.names and set(self.names) <= set(data.columns) else data.columns
            names = [_find_coordinate(coordinate, candidates) for coordinate in COLUMN_WORDS]
            data, order = data[names], [0, 1]
        else:
            order = self._column_order
            names = [f"column {index}" for index in order]
        values = _read_matrix(data)
        if values.ndim != 2 or values.shape[1] != 2:
            raise ValueError(f"Expected latitude and longitude in degrees, of shape (N, 2), not {values.shape}.")
        latitude, longitude = (values := values[:, order]).T
        _check_range(f"The longitude ({names[1]})", longitude, 360, "The unit is degrees; NaN marks a missing value.")
        is_swapped = not (abs(longitude) > 90).any() and not (abs(latitude) > 360).any()
        advice = "Are the two columns swapped?" if is_swapped else "The unit is degrees; NaN marks a missing value."
        _check_range(f"The latitude ({names[0]})", latitude, 90, advice)
        return values

    def convert_to_points(self, values: Tensor) -> Tensor:
        return convert_to_unit_vectors(*values.T)

    def describe_values(self, values: np.ndarray) -> str:
        latitude, longitude = (self.names[index] if self.names else index for index in self._column_order)
        description = f"Latitude is column {latitude!r} and longitude is column {longitude!r}, in degrees."
        if (abs(values) <= (math.pi / 2, math.tau)).all():
            description += " Every value is in the range of radians; if they are radians, apply numpy.degrees."
        return description

    def _compute_degrees(self, x: Tensor) -> np.ndarray:
        latitude, longitude = convert_to_degrees(x.detach().cpu().double())
        return np.column_stack([latitude, (longitude - self.starts[0]) % 360 + self.starts[0]])

    def decode(self, x: Tensor) -> Any:
        return self._join_columns(self._compute_degrees(x)[:, self._column_order])

    def check_compatible(self, other: Codec, rows: np.ndarray) -> bool:
        return isinstance(other, SphereCoordinates)

    def project(self, x: Tensor) -> tuple[np.ndarray, tuple[str, str]]:
        return self._compute_degrees(x)[:, [1, 0]], ("longitude", "latitude")

    @cached_property
    def charts(self) -> list[Chart]:
        return Globe(*self.view).list_views()


@dataclass(frozen=True)
class TorusAngles(ManifoldCodec):
    """One angle in radians in each column."""

    stored_type = "torus"
    modality = "torus"
    manifold = Torus()

    @classmethod
    def fit(cls, data: Any) -> Self:
        names = list(map(str, data.columns)) if _has_column_names(data) else None
        angle_count = data.shape[1]
        if not 1 <= angle_count <= MAX_ANGLES:
            raise ValueError(f"modality='torus' takes 1 to {MAX_ANGLES} columns of angles, not {angle_count}.")
        codec = cls((angle_count,), names, [])
        return replace(codec, starts=[_choose_start(column, math.pi) for column in codec.read_values(data).T])

    def read_values(self, data: Any) -> np.ndarray:
        if self.names and _has_column_names(data):
            table = data.rename(columns=str)
            data = table[[find_column(name, table.columns) for name in self.names]]
        values = _read_matrix(data)
        if values.ndim == 1 and self.shape == (1,):
            values = values[:, None]
        if values.shape[1:] != self.shape:
            raise ValueError(f"Expected angles of shape (N, {self.shape[0]}), not {values.shape}.")
        advice = "The unit is radians: convert degrees with numpy.radians, and reduce larger angles modulo 2π."
        for name, column in zip(self.names or range(self.shape[0]), values.T, strict=True):
            _check_range(f"The angle in column {name!r}", column, MAX_RADIANS, advice)
        return values

    def convert_to_points(self, values: Tensor) -> Tensor:
        return self.manifold.project(values)

    def describe_values(self, values: np.ndarray) -> str:
        return "Every column is an angle in radians."

    def _compute_radians(self, x: Tensor) -> np.ndarray:
        return (as_array(x).astype(np.float64) - self.starts) % math.tau + self.starts

    def decode(self, x: Tensor) -> Any:
        return self._join_columns(self._compute_radians(x))

    def check_compatible(self, other: Codec, rows: np.ndarray) -> bool:
        return isinstance(other, TorusAngles) and (other.shape, other.names) == (self.shape, self.names)

    def project(self, x: Tensor) -> tuple[np.ndarray, tuple[str, str]]:
        first, second, *_ = [*(self.names or ["angle 0", "angle 1"]), "y"]
        return self._compute_radians(x)[:, :2], (first, second)

    @cached_property
    def charts(self) -> list[Chart]:
        _, axes = self.project(torch.zeros(1, *self.shape))
        return [FlatTorus((self.starts[0], self.starts[1]), axes)]
