"""From the text cells of a table file to typed columns. A value with two readings is refused."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # training on images needs no pandas
    import pandas as pd

MISSING_TEXT = ("", "?")  # "NA" and "None" are also names
MISSING_NUMBER = re.compile(r"[?*.\-–—]*|n/?a|-?nan|null|none|<na>|#[a-z/0]+[!?]?", re.IGNORECASE)
NUMBER_LIKE = re.compile(r"[-+−($€£]*[.,]?\d[\d \xa0.,']*([eE][-+]?\d+)?[%$€£)\-]?|[-+]?[iI]nf")
DECIMAL = r"[-+]?(0{0}\d+|\d{{4,}}{0}\d+|\d*{0}(\d\d?|\d{{4,}}))([eE][-+]?\d+)?"  # unlike 1,234 and 1.234
GROUPED_BY_POINTS = r"[-+]?[1-9]\d{0,2}(\.\d{3})+"
DATE_LIKE = r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/. ](\d\d?|[A-Za-z]{3})[-/. ]\d{4})([ T]\d.*)?"
DAY_FORMATS = ("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y")
DATE_FORMATS = ("ISO8601", *map("".join, product(DAY_FORMATS, ("", " %H:%M", " %H:%M:%S", " %I:%M:%S %p"))))
SUMMARY_ROW_COUNT = 4  # at either end of a table


def parse_cells(cells: pd.DataFrame, separator: str | None, options: dict[str, Any]) -> pd.DataFrame:
    """Type each text column that `options["dtype"]` does not name, and drop empty rows and unnamed filler columns."""
    table = cells.rename(columns=lambda name: str(name).strip())
    if table.columns.has_duplicates:
        raise ValueError(f"two columns are named {table.columns[table.columns.duplicated()][0]!r}. Pass names=.")
    dtype = options.get("dtype", {})
    fixed_names = [str(name) for name in dtype] if isinstance(dtype, dict) else list(table.columns)
    text = table.select_dtypes("str").apply(lambda column: column.str.strip())
    table[text.columns] = text.mask(text == "")
    table = table.dropna(how="all")
    for index, name in enumerate(table.columns):
        is_row_number = index == 0 and table[name].is_unique and table[name].astype(str).str.isdecimal().all()
        is_unnamed = name.startswith("Unnamed: ")
        if (is_unnamed and is_row_number) or ((is_unnamed or name == str(index)) and table[name].isna().all()):
            table = table.drop(columns=name)
    text = table.select_dtypes("str").drop(columns=fixed_names, errors="ignore")
    decimal = options.get("decimal") or _detect_decimal(text, separator, options.get("thousands"))
    for name in text:
        table[name] = _parse_column(text[name], decimal, options)
    if "nrows" not in options:
        _refuse_summary_rows(table)
    return table if options.get("index_col", False) is not False else table.reset_index(drop=True)


def _describe_cell(cells: pd.Series) -> str:
    return f"{cells.iloc[0]!r} in column {cells.name!r}, {cells.index.name or 'row'} {cells.index[0]},"


def _detect_decimal(text: pd.DataFrame, separator: str | None, thousands: str | None) -> str:
    def has_decimals(mark: str) -> bool:
        return any((text[name].dropna().str.fullmatch(DECIMAL.format(re.escape(mark))).mean() > 0.1) for name in text)

    if thousands == "." or (separator != "," and thousands != "," and has_decimals(",")):
        return ","
    if separator == ";" and not thousands and not has_decimals("."):
        for name in text:
            grouped = text[name][text[name].str.fullmatch(GROUPED_BY_POINTS)]
            if len(grouped):
                raise ValueError(f"{_describe_cell(grouped)} has two readings. Pass thousands='.' or decimal='.'.")
    return "."


def _parse_column(column: pd.Series, decimal: str, options: dict[str, Any]) -> pd.Series:
    import pandas as pd

    known = column[column.notna() & ~column.str.fullmatch(MISSING_NUMBER.pattern, case=False)]
    if known.str.fullmatch(DATE_LIKE).mean() > 0.5:
        return _parse_dates(known, options.get("dayfirst")).reindex(column.index)
    if len(known) and known.str.lower().isin(["true", "false"]).all():
        return (known.str.lower() == "true").astype(bool if len(known) == len(column) else "boolean")
    if column.notna().any() and not known.str.fullmatch(NUMBER_LIKE.pattern).mean() > 0.5:
        return column.mask(column.isin(MISSING_TEXT))
    if known.str.fullmatch(r"0\d+").any() and known.str.isdecimal().all():  # codes, whose zeros a number would lose
        return known.astype("category")
    plain = known.str.replace("−", "-")
    plain = plain.str.replace(options["thousands"], "") if options.get("thousands") else plain
    plain = plain if decimal == "." else plain.str.replace(".", "?").str.replace(decimal, ".")
    numbers = pd.to_numeric(plain, errors="coerce")
    if numbers.isna().any():
        raise ValueError(
            f"{_describe_cell(known[numbers.isna()])} is not a plain number. Pass na_values=, thousands=, decimal= or "
            f"skiprows=, or dtype={{{column.name!r}: 'category'}} if the column is text."
        )
    return numbers.reindex(column.index)


def _parse_dates(cells: pd.Series, dayfirst: bool | None) -> pd.Series:
    import pandas as pd

    readings = []
    has_offsets = bool(cells.str.contains(r":[\d.]+ ?[-+]\d").any())
    for date_format in DATE_FORMATS:
        if dayfirst is None or not date_format.startswith("%m" if dayfirst else "%d"):
            with suppress(ValueError):
                readings.append(pd.to_datetime(cells, format=date_format, utc=has_offsets))
    if not readings:
        advice = f"Pass na_values=, or parse_dates=[{cells.name!r}] and date_format="
        odd = cells[~cells.str.fullmatch(DATE_LIKE)]
        raise ValueError(
            f"{_describe_cell(odd if len(odd) else cells)} has no known date format for its column. {advice}."
        )
    if not readings[0].equals(readings[-1]):
        raise ValueError(f"{_describe_cell(cells[readings[0] != readings[-1]])} has two readings. Pass dayfirst=.")
    return readings[0]


def _refuse_summary_rows(table: pd.DataFrame) -> None:
    """Means and notes may stand beside a total, so each sum leaves out some rows at either end."""
    values = table.select_dtypes("number").to_numpy(dtype=float, na_value=np.nan)
    finite = np.where(np.isfinite(values), values, 0)
    unit = table.index.name or "row"
    advice = f"Pass skiprows= or nrows= to leave it out, or nrows={2 * len(table)} if it is data."
    for top, bottom in product(range(SUMMARY_ROW_COUNT + 1), repeat=2):
        body = finite[top : len(table) - bottom]
        if len(body) <= SUMMARY_ROW_COUNT:
            continue
        sums = body.sum(0)
        for index in (*range(top), *range(-bottom, 0)):
            is_sum = np.isclose(values[index], sums, rtol=1e-4, atol=0)
            is_large = is_sum.any() and np.abs(values[index]) > 2 * np.abs(body).max(0)
            if (is_sum & is_large).any() and 2 * is_sum.sum() > np.isfinite(values[index]).sum():
                raise ValueError(f"{unit} {table.index[index]} is the total of the other rows. {advice}")
    is_note = table.iloc[:, 1:].isna().all(axis=1)
    if table.shape[1] > 2 and is_note.sum() <= SUMMARY_ROW_COUNT and is_note.iloc[-1:].any():
        raise ValueError(f"{unit} {table.index[-1]} has only its first cell, like a note. {advice}")
