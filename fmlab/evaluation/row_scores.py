"""`fmlab score`: a table file's rows, each with its log-density."""

from pathlib import Path
from typing import Any

import pandas as pd

from fmlab.datasets.table_cells import MISSING_TEXT
from fmlab.datasets.table_files import PARQUET_SUFFIXES, read_table
from fmlab.files import write_atomically
from fmlab.flows.flow import Flow

SCORE_COLUMN = "log_prob"


def _list_text_levels(flow: Flow) -> dict[str, list[Any]]:
    """The known values of each column that was text in training."""
    levels = {str(column.name): column.levels for column in getattr(flow.units, "columns", [])}
    levels[str(getattr(flow.units, "label", None))] = flow.classes
    return {name: values for name, values in levels.items() if values and all(isinstance(v, str) for v in values)}


def _read_rows(flow: Flow, file: Path, options: dict[str, Any]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows as the flow takes them, and as they were written."""
    if file.suffix.lower() in PARQUET_SUFFIXES:
        table = read_table(file, **options)
        return table, table
    # Text in training is text here, even if this file's few values look like numbers.
    text_levels = _list_text_levels(flow)
    table = read_table(file, **options | {"dtype": dict.fromkeys(text_levels, str) | options.get("dtype", {})})
    for name in text_levels.keys() & set(table.columns):
        table[name] = table[name].mask(table[name].isin(set(MISSING_TEXT) - set(text_levels[name])))
    return table, read_table(file, **options | {"dtype": str})


def score_file(
    flow: Flow,
    file: str | Path,
    out: str | Path,
    *,
    overwrite: bool = False,
    read_options: dict[str, Any] | None = None,
    **options: Any,
) -> Path:
    """Write the rows of a table file, in order and as they were typed, with a last column `log_prob`.

    Args:
        file: Any file that `read_table` reads. Columns that the flow does not model are copied too.
        out: The CSV file to write.
        overwrite: Replace `out` if it exists.
        read_options: For `read_table`, such as {"thousands": ","}.
        options: Those of `Flow.log_prob`.
    """
    output_path = Path(out).expanduser()
    if not flow.units.draws_points:
        raise ValueError(f"score is for rows of a table, and this flow makes {flow.units.noun}. Use evaluate.")
    if output_path.suffix.lower() != ".csv":
        raise ValueError(f"out must name a .csv file, not {str(out)!r}.")
    if output_path.exists() and overwrite is not True:
        raise FileExistsError(f"{output_path} exists. Choose another out, or pass overwrite as true.")
    if not isinstance(read_options, dict | None):
        raise TypeError(f'read_options must be a dict such as {{"sep": ";"}}, not {read_options!r}.')
    table, cells = _read_rows(flow, Path(file), read_options or {})
    if table.empty:
        raise ValueError(f"{file} has no rows to score.")
    if SCORE_COLUMN in table.columns:
        raise ValueError(f"{file} already has a column {SCORE_COLUMN!r}. Rename or remove it.")
    with write_atomically(output_path) as output:  # opened first, so that a bad path fails before the work
        scored = cells.assign(**{SCORE_COLUMN: flow.log_prob(table, **options)})
        scored.to_csv(output, index=any(scored.index.names))
    return output_path
