"""The largest requests that a flow accepts."""

from numbers import Integral
from typing import Any

MAX_COUNT = 10**8
MAX_VALUES = 2**34  # of one result in memory; 50,000 images of 256 x 256 have under 2**34


def check_count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}.")
    if int(value) > MAX_COUNT:
        raise ValueError(f"{name}={value:,} exceeds the limit of {MAX_COUNT:,}.")
    return int(value)


def check_value_count(request: str, value_count: int) -> None:
    if value_count > MAX_VALUES:
        raise ValueError(
            f"{request} needs {value_count:,} values in memory, above the limit of {MAX_VALUES:,}. "
            "Ask for fewer at a time; `fmlab sample` writes any number of samples to files."
        )
