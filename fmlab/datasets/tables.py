"""Tables as data sets: the type of each column, and the simplest codec that represents them all."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from fmlab.codecs.column import Column
from fmlab.codecs.columns import Columns
from fmlab.codecs.histograms import MAX_PANELS, build_histogram
from fmlab.codecs.table import TableCodec, find_column
from fmlab.codecs.typed_columns import MixedColumns, WarpedColumns, compute_normal_scores, stack_columns
from fmlab.datasets.affine_tables import MIN_ROWS, Table, build_affine_dataset, separate_labels
from fmlab.datasets.column_fitting import FittedColumn, fit_categories, fit_numbers
from fmlab.datasets.column_reading import MAX_CATEGORIES, read_column
from fmlab.datasets.dataset import Dataset, Split, compute_fingerprint, draw_held_out_mask
from fmlab.datasets.whitening import complete_rows, fit_whitening
from fmlab.messages import describe_unknown_name

COLUMN_TYPES = ("category", "number", "continuous", "positive", "real", "date", "ignore")
MAX_DISCRETE_COLUMNS = 256
MAX_NAMES_SHOWN = 12
# A point mass's frequency over its neighbours': it must be plain to change the model, but not once that has states.
FIRST_POINT_MASS_RATIO, FURTHER_POINT_MASS_RATIO = 10.0, 2.0


def _parse_column_types(column_types: Any, table: Table) -> dict[Any, Any]:
    if not isinstance(column_types, Mapping):
        raise ValueError(f"column_types must be a dict such as {{'zip': 'category'}}, not {column_types!r}.")
    for name, requested in column_types.items():
        if isinstance(requested, str) and requested not in COLUMN_TYPES:
            raise ValueError(describe_unknown_name("column type", requested, COLUMN_TYPES))
        is_pair = isinstance(requested, list | tuple) and len(requested) == 2
        is_range = is_pair and all(end is None or isinstance(end, Real) and math.isfinite(end) for end in requested)
        if not (isinstance(requested, str) or is_range):
            raise ValueError(f"column_types[{name!r}] must be a type's name or finite bounds such as (0, None).")
    return {find_column(name, table.cells.columns): requested for name, requested in column_types.items()}


def _fit_columns(
    columns: list[Column], values: dict[Any, np.ndarray], is_training: np.ndarray, types: dict[Any, Any]
) -> list[FittedColumn]:
    def fit_column(column: Column, min_ratio: float | None) -> FittedColumn:
        if column.kind == "category":
            return fit_categories(column, values[column.name])
        return fit_numbers(column, values[column.name], is_training, types.get(column.name), min_ratio)

    def list_discrete(fitted: list[FittedColumn]) -> list[Column]:
        return [column for column, _, _ in fitted if column.levels and not column.is_constant]

    fitted = [fit_column(column, FIRST_POINT_MASS_RATIO) for column in columns]
    if list_discrete(fitted):
        fitted = [fit_column(column, FURTHER_POINT_MASS_RATIO) for column in columns]
    if len(list_discrete(fitted)) > MAX_DISCRETE_COLUMNS:  # such as flattened images
        fitted = [fit_column(column, None) for column in columns]
    discrete = list_discrete(fitted)
    if len(discrete) > MAX_DISCRETE_COLUMNS:
        raise ValueError(f"The table has {len(discrete):,} columns of categories; the limit is {MAX_DISCRETE_COLUMNS}.")
    return fitted


def _limit_categories(read: dict[Any, Column | str], types: dict[Any, Any]) -> dict[Any, Column | str]:
    """`read` without the largest columns of categories, if there are too many in all."""
    count = 0
    limited = dict(read)
    for column in sorted((c for c in read.values() if isinstance(c, Column)), key=lambda column: len(column.levels)):
        count += len(column.levels)
        if count > MAX_CATEGORIES:
            reason = f"{len(column.levels):,} categories; the limit for a table is {MAX_CATEGORIES:,}"
            if column.name in types:
                raise ValueError(f"Column {column.name!r} has {reason}. Merge the rare ones.")
            limited[column.name] = reason
    return limited


def _fit_codec(
    table: Table, fitted: list[FittedColumn], values: dict[Any, np.ndarray], is_training: np.ndarray
) -> TableCodec:
    columns = [column for column, _, _ in fitted]
    layout = table.describe_layout([column.name for column in columns])
    varying = sorted((c for c in columns if not c.is_constant), key=lambda column: column.kind != "number")
    is_mixed = any(column.levels or column.has_missing for column in varying)
    warped = [column for column in varying if column.warp]
    rows = stack_columns([values[column.name][is_training] for column in warped], int(is_training.sum()))
    units: TableCodec
    if not is_mixed and all(is_plain for _, _, is_plain in fitted):
        mean, whiten = fit_whitening(rows, np.zeros(len(warped)))
        dtypes = [column.dtype for column in columns]
        units = Columns((len(mean),), mean.tolist(), whiten.tolist(), dtypes=dtypes, **layout)
    else:
        mean, whiten = _fit_score_whitening(warped, rows) if warped else (np.empty(0), np.empty((0, 0)))
        shape = (len(warped) + sum(bool(column.levels) for column in varying),)
        units = (MixedColumns if is_mixed else WarpedColumns)(
            shape, mean.tolist(), whiten.tolist(), columns=columns, **layout
        )
    if len(varying) == 2 and not is_mixed:  # a scatter plot shows more
        return units
    histograms = [
        build_histogram(str(c.name), values[c.name], c.format_value, c.step, c.kind == "category")
        for c in varying[:MAX_PANELS]
    ]
    return replace(units, histograms=histograms)


def _fit_score_whitening(warped: list[Column], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A cell with a point mass counts as missing."""
    warps = [column.warp for column in warped if column.warp]
    for index, column in enumerate(warped):
        rows[np.isin(rows[:, index], column.levels), index] = np.nan
    if any(column.step for column in warped):
        rows += [column.step for column in warped] * np.random.default_rng(0).uniform(-0.5, 0.5, rows.shape)
    return fit_whitening(complete_rows(compute_normal_scores(warps, rows)), np.zeros(len(warped)))


def _list_notes(fitted: list[FittedColumn], left_out: dict[Any, str], values: dict[Any, np.ndarray]) -> list[str]:
    groups = defaultdict(list)
    for column, description, _ in fitted:
        groups[description].append(repr(column.name))
    for name, reason in left_out.items():
        groups[f"left out ({reason})"].append(repr(name))
    for column, _, _ in fitted:
        if column.has_missing:
            groups["missing cells"].append(f"{np.isnan(values[column.name]).sum():,} in {column.name!r}")
    return [
        f"{title[0].upper()}{title[1:]}: {', '.join(names[:MAX_NAMES_SHOWN])}"
        + f" and {len(names) - MAX_NAMES_SHOWN:,} more" * (len(names) > MAX_NAMES_SHOWN)
        for title, names in groups.items()
    ]


def build_table_dataset(name: str, data: Any, labels: Any = None, column_types: Any = None) -> Dataset:
    """`data` is a DataFrame or a 2-D array; `labels` is a column's name or one label per row. Every row is kept."""
    table = separate_labels(name, data, labels)
    types = _parse_column_types({} if column_types is None else column_types, table)
    if len(table.cells) < MIN_ROWS:
        raise ValueError(f"{name} has {len(table.cells)} complete rows; training needs {MIN_ROWS} or more.")
    read = {column: read_column(column, cells, types.get(column)) for column, cells in table.cells.items()}
    read = _limit_categories(read, types)
    left_out = {column: reason for column, reason in read.items() if isinstance(reason, str)}
    columns = [column for column in read.values() if isinstance(column, Column)]
    values = {column.name: column.read(table.cells[column.name]) for column in columns}
    columns = [replace(column, has_missing=bool(np.isnan(values[column.name]).any())) for column in columns]
    is_held_out = draw_held_out_mask(len(table.cells))
    fitted = _fit_columns(columns, values, ~is_held_out, types)
    notes = _list_notes(fitted, left_out, values)
    varying = [column for column, _, _ in fitted if not column.is_constant]
    if not varying:
        raise ValueError(f"{name} has no column that varies, so there is no density to learn. {'. '.join(notes)}.")

    units = _fit_codec(table, fitted, values, ~is_held_out)
    packed = units.pack(table.cells[units.names])
    train, held_out = (Split(packed[rows], table.class_indices[rows]) for rows in (~is_held_out, is_held_out))
    content = [np.column_stack([values[column.name] for column in varying])]
    content += [np.array(list(map(str, column.levels))) for column in varying if column.kind == "category"]
    ignored = [column for column, reason in left_out.items() if reason == "ignored"]
    ignored += [column for column, requested in types.items() if requested == "category"]
    build_affine = partial(build_affine_dataset, replace(table, cells=table.cells.drop(columns=ignored)))
    fingerprint = compute_fingerprint(*content)
    return Dataset(name, units, train, held_out, fingerprint, table.classes, notes=notes, build_affine=build_affine)
