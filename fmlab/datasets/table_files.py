"""Find the cells of a table file. A layout with two readings is refused, with the pandas option that settles it."""

import bz2
import csv
import gzip
import lzma
import re
import zlib
from collections import Counter, defaultdict
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from fmlab.datasets.table_cells import MISSING_NUMBER, NUMBER_LIKE, parse_cells

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
PARQUET_SUFFIXES = (".parquet", ".pq")
EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".data", *PARQUET_SUFFIXES, *EXCEL_SUFFIXES)
LAYOUT_OPTIONS = {"header", "names", "skiprows", "index_col", "comment"}
INSPECTED_LINE_COUNT = 200


def get_format_suffix(path: Path) -> str:
    """The suffix in lower case, before any suffix of compression: ".csv" for a.CSV.gz, and ".gz" for a.tar.gz."""
    is_compressed_table = path.suffix.lower() in OPENERS and Path(path.stem).suffix.lower() in SUFFIXES
    return (Path(path.stem) if is_compressed_table else path).suffix.lower()


def read_table(path: str | Path, **options: Any) -> Any:
    """A CSV, TSV, Excel or Parquet file as a DataFrame. docs/data.md lists what is recognised and what is refused.

    Args:
        path: A text file is UTF-8, and may be compressed as .gz, .bz2 or .xz.
        options: For pandas' `read_csv`, `read_excel` or `read_parquet`. Each replaces what would be detected.
    """
    import pandas as pd

    path = Path(path).expanduser()
    try:
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return pd.read_parquet(path, **options)
        return parse_cells(*_read_cells(path, options), options)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8. Save it as 'CSV UTF-8', or pass encoding= to read_table.") from error
    except (ValueError, ImportError, EOFError, csv.Error, zlib.error, lzma.LZMAError, BadZipFile) as error:
        raise ValueError(f"fmlab.read_table cannot read {path}: {error}") from error


def _read_cells(path: Path, options: dict[str, Any]) -> tuple[Any, str | None]:
    """A DataFrame of text, indexed by line if its header was detected, and the separator."""
    import pandas as pd

    is_excel = path.suffix.lower() in EXCEL_SUFFIXES
    rows, layout = _inspect_workbook(path, options) if is_excel else _inspect_text(path, options)
    if not LAYOUT_OPTIONS & options.keys():
        layout |= _locate_header(rows) | ({} if is_excel else {"index_col": False, "skip_blank_lines": False})
    dtype = options.get("dtype", {})
    arguments = {"keep_default_na": False} | layout | options
    arguments["dtype"] = defaultdict(lambda: str, dtype) if isinstance(dtype, dict) else dtype
    if is_excel:
        arguments.pop("dayfirst", None)  # read_excel lacks it, and parse_cells applies it
    cells = (pd.read_excel if is_excel else pd.read_csv)(path, **arguments)
    if "skiprows" in layout:
        first_line = layout["skiprows"] + (2 if layout["header"] == 0 else 1)
        cells.index = pd.RangeIndex(first_line, first_line + len(cells), name="line")
    return cells, layout.get("sep")


def _inspect_workbook(path: Path, options: dict[str, Any]) -> tuple[list[list[str]], dict[str, Any]]:
    """The first rows of the sheet, and no options."""
    import pandas as pd

    sheets = pd.read_excel(path, sheet_name=None, header=None, nrows=INSPECTED_LINE_COUNT, dtype=str, na_filter=False)
    names = list(sheets)
    if "sheet_name" not in options and max(names, key=lambda name: sheets[name].size) != names[0]:
        raise ValueError(f"the first of the sheets {names} is not the largest. Pass sheet_name=.")
    chosen = options.get("sheet_name", 0)
    if chosen not in [*names, *range(len(names))]:
        raise ValueError(f"sheet_name={chosen!r} is not one of {names}.")
    return sheets[chosen if chosen in names else names[chosen]].to_numpy().tolist(), {}


def _inspect_text(path: Path, options: dict[str, Any]) -> tuple[list[list[str]], dict[str, Any]]:
    """The first rows, split by the separator that gives most of them the same number of cells, and its options."""
    with OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding=options.get("encoding", "utf-8-sig")) as file:
        lines = list(islice(file, INSPECTED_LINE_COUNT))

    def split_lines(separator: str) -> list[list[str]]:
        if len(separator) > 1:  # a regular expression, as in pandas
            return [re.split(separator, line.strip()) for line in lines]
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))

    def count_regular_rows(separator: str) -> int:
        width, row_count = Counter([len(row) for row in split_lines(separator) if any(row)] or [0]).most_common(1)[0]
        return row_count if width > 1 else 0

    has_numbers = any(NUMBER_LIKE.fullmatch(word) for line in lines for word in line.split())
    candidates = "\t;,| " if has_numbers else "\t;,|"  # the first wins a tie: the later ones also occur inside cells
    separator = options.get("sep") or options.get("delimiter") or max(candidates, key=count_regular_rows)
    return split_lines(separator), {"skipinitialspace": True} | ({} if "delimiter" in options else {"sep": separator})


def _locate_header(rows: list[list[str]]) -> dict[str, Any]:
    """The `skiprows` and `header` options. Only lines of a single cell are skipped, and only above a clear header."""
    grid = np.strings.strip(np.array(list(zip_longest(*rows, fillvalue="")), dtype="T").T)
    is_filled = grid != ""
    if not is_filled.any():
        raise ValueError("it is empty.")
    is_table_row = np.delete(is_filled, is_filled.any(0).argmax(), axis=1).any(1)
    start = int((is_table_row if is_table_row.any() else is_filled.any(1)).argmax())
    has_title = is_filled[:start].any()
    first, body = grid[start], grid[start + 1 :]
    if is_filled[start:, len(rows[start]) :].any():
        raise ValueError(f"line {start + 1} has fewer cells than later ones. Pass skiprows=, names= or index_col=0.")
    is_number = np.vectorize(lambda cell: bool(NUMBER_LIKE.fullmatch(cell)))(grid[start:])
    is_word = ~is_number & np.vectorize(lambda cell: not MISSING_NUMBER.fullmatch(cell))(grid[start:])
    words, numbers = is_word[0], is_number[0]
    recurring = words & (body == first).any(0)  # a name seldom recurs in its column
    words_recur = 2 * recurring.sum() > words.sum()
    has_word_over_numbers = (words & (is_number[1:].sum(0) > is_word[1:].sum(0))).any()
    has_word_over_numbers &= not (numbers.any() and recurring.any())
    is_counter = _is_counter(first[numbers]) and 10 * sum(map(_is_counter, body[:, numbers])) < len(body)
    if has_word_over_numbers or is_counter or not (has_title or words_recur or numbers.any()):
        duplicates = [name for name, count in Counter(first).items() if name and count > 1]
        if duplicates:
            raise ValueError(f"line {start + 1} names two columns {duplicates[0]!r}. Rename one, or pass names=.")
        return {"skiprows": start, "header": 0}
    if has_title:
        advice = "Pass skiprows= and header= if it is a title, or sep=';' if it names the only column."
        raise ValueError(f"line {is_filled.any(1).argmax() + 1} has one cell, and no clear header follows. {advice}")
    if numbers.any() and (words_recur or not words.any()):
        return {"skiprows": start, "header": None}
    raise ValueError(f"line {start + 1}, {list(first[:5])}, may be a header or data. Pass header=0 or header=None.")


def _is_counter(cells: Any) -> bool:
    """Whether numbers look like column names: rising years, or the 0, 1, 2 that pandas writes."""
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    is_years = all(1800 < number < 2200 for number in numbers) and numbers == sorted(set(numbers))
    return len(numbers) == len(cells) > 1 and (is_years or numbers == list(range(len(numbers))))
