"""What the table benchmarks share: the splits of UCI's Adult and Magic, arguments and stored results."""

import argparse
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

ADULT_HEADER = (
    "age workclass fnlwgt education education_num marital_status occupation relationship race sex "
    "capital_gain capital_loss hours_per_week native_country income"
)


@dataclass(frozen=True)
class Problem:
    name: str
    train: pd.DataFrame
    test: pd.DataFrame
    target: str


def load_adult(train_file: Path, test_file: Path) -> Problem:
    """The published split: 32,561 and 16,281 rows. `?` is a missing cell."""
    options = {"names": ADULT_HEADER.split(), "skipinitialspace": True, "na_values": "?", "comment": "|"}
    train = pd.read_csv(train_file, **options)
    test = pd.read_csv(test_file, **options)
    return Problem("adult", train, test.assign(income=test.income.str.rstrip(".")), "income")


def load_magic(file: Path) -> Problem:
    """A random split: 17,118 and 1,902 rows."""
    table = pd.read_csv(file).sample(frac=1, random_state=0, ignore_index=True)
    test_count = len(table) // 10
    return Problem("magic", table[test_count:].reset_index(drop=True), table[:test_count], "class")


def build_parser(description: str | None, model_names: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("output_directory", type=Path, help="a model whose results are there is not run again")
    parser.add_argument("--adult", nargs=2, type=Path, metavar=("TRAIN", "TEST"), help="adult.data and adult.test")
    parser.add_argument("--magic", type=Path, help="magic04.data, with a header that calls the last column class")
    parser.add_argument("--models", nargs="+", choices=list(model_names), default=list(model_names))
    return parser


def load_problems(arguments: argparse.Namespace) -> list[Problem]:
    problems = [load_adult(*arguments.adult)] if arguments.adult else []
    return problems + ([load_magic(arguments.magic)] if arguments.magic else [])


def write_result(stem: Path, table: pd.DataFrame, record: dict[str, float]) -> None:
    """The record is written last, so it marks a complete result."""
    table.to_csv(f"{stem}.csv", index=False)
    Path(f"{stem}.json").write_text(json.dumps(record))


def has_result(stem: Path) -> bool:
    return Path(f"{stem}.json").exists()


def read_result(stem: Path) -> tuple[pd.DataFrame, dict[str, float]]:
    return pd.read_csv(f"{stem}.csv", float_precision="round_trip"), json.loads(Path(f"{stem}.json").read_text())
