"""What a column holds: numbers, dates, durations, categories, or nothing that can be modelled."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from fmlab.codecs.column import Column, read_numbers, to_json_value

MAX_CATEGORIES = 20_000  # in all columns together
FORMATTED_NUMBER = r"[\s(+\-−'$€£¥<>~]*[.,]?\d[\d\s.,'’]*([eE][+-]?\d+)?\s*[%$€£¥)\-]?\s*([A-Za-z°µ/]{1,4})?\s*"
NUMBER_LIKE_TEXT = r"\d{1,2}\.\d{1,2}\.\d{2,4}|\s*\d+(st|nd|rd|th)"
IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|key|index)$)|[a-z](Id|ID)$|^Unnamed: ")
DATE_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M")
NUMBER_TYPES = ("decimal", "integer", "floating", "mixed-integer-float")


def read_plain_numbers(cells: Any) -> np.ndarray | None:
    """A Series' values, or None if they are not numbers. Numbers that were read as text are an error."""
    import pandas as pd

    cells = cells.infer_objects()
    if cells.dtype.kind in "iufb" or pd.api.types.infer_dtype(cells) in (*NUMBER_TYPES, "boolean"):
        return read_numbers(cells, "number")
    if cells.dtype.kind != "O" or isinstance(cells.dtype, pd.CategoricalDtype):
        return None
    text = cells.dropna().astype(str)
    sample = text.iloc[:: len(text) // 10_000 + 1]
    if not (sample.str.fullmatch(FORMATTED_NUMBER) & ~sample.str.fullmatch(NUMBER_LIKE_TEXT)).mean() > 0.5:
        return None
    odd = text[pd.to_numeric(text, errors="coerce").isna()]
    cause = f"of {odd.iloc[0]!r} in row {odd.index[0]}" if len(odd) else f"they are strings, like {text.iloc[0]!r}"
    raise ValueError(
        f"Column {cells.name!r} holds numbers but was read as text, because {cause}. Write plain numbers and leave "
        f"missing cells empty, convert it with pandas.to_numeric, or pass column_types={{{cells.name!r}: 'category'}}."
    )


def _find_date_format(cells: Any) -> str | None:
    """Only ISO 8601 is recognised in strings: any other order of day and month would be a guess."""
    import pandas as pd

    inferred = pd.api.types.infer_dtype(cells)
    if inferred != "string":
        return "object" if inferred == "date" else None
    known = cells.dropna()
    for date_format in DATE_FORMATS:
        if all(pd.to_datetime(part, format=date_format, errors="coerce").notna().all() for part in (known[:1], known)):
            return date_format
    return None


def _describe_categories(column: Column, cells: Any) -> Column:
    import pandas as pd

    levels = sorted({to_json_value(value) for value in cells.dropna().unique()}, key=lambda v: (isinstance(v, str), v))
    if isinstance(cells.dtype, pd.CategoricalDtype):
        categories = [to_json_value(value) for value in cells.dtype.categories]
        column = replace(column, categories=categories, is_ordered=bool(cells.dtype.ordered))
    return replace(column, kind="category", levels=levels)


def _is_identifier(name: Any, values: np.ndarray) -> bool:
    """Distinct integers under a name such as `id`. An array's columns have no names, so none is one."""
    is_named = isinstance(name, str) and IDENTIFIER_NAME.search(name)
    return bool(is_named and (values == values.round()).all() and len(np.unique(values)) == len(values))


def read_column(name: Any, cells: Any, requested_type: Any) -> Column | str:
    """The column's kind, dtype and categories, or the reason to leave it out. `requested_type` may be None."""
    import pandas as pd

    column = Column(name, "number", str(cells.dtype))
    inferred = pd.api.types.infer_dtype(cells)
    if requested_type == "ignore" or cells.isna().all():
        return "ignored" if requested_type == "ignore" else "empty"
    if cells.dtype.kind == "c":
        raise ValueError(f"Column {name!r} holds complex numbers. Pass its real and imaginary parts as two columns.")
    if cells.dtype.kind == "O" and not cells.iloc[:: len(cells) // 1000 + 1].map(pd.api.types.is_hashable).all():
        return "lists or arrays"
    if requested_type == "category" or (requested_type is None and inferred in ("boolean", "categorical")):
        return _describe_categories(column, cells)
    if date_format := _find_date_format(cells):
        return replace(column, kind="date", date_format=date_format)
    if inferred in ("datetime", "datetime64") or requested_type == "date":
        return replace(column, kind="date", dtype=column.dtype if cells.dtype.kind == "M" else "datetime64[us]")
    if inferred in ("timedelta", "timedelta64"):
        return replace(column, kind="duration")
    values = read_plain_numbers(cells) if requested_type is None else read_numbers(cells, "number")
    if values is None:
        distinct_count = cells.nunique()
        is_free_text = distinct_count > max(10, cells.count() / 2)
        return "identifiers or free text" if is_free_text else _describe_categories(column, cells)
    if np.isnan(values).all():
        return "empty"
    if requested_type is None and _is_identifier(name, values):
        return "identifiers or free text"
    return column if cells.dtype.kind in "iuf" else replace(column, dtype="float64")
