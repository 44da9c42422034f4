"""Values as they arrive from a command line or from papermill."""

import json
from typing import Any

WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_literal(value: Any) -> Any:
    """What a person meant: "false" is False, "1e-4" is 0.0001, 1e5 is 100000 and '["a"]' is a list."""
    if isinstance(value, str):
        if value.lower() in WORDS:
            return WORDS[value.lower()]
        try:
            value = json.loads(value)
        except ValueError:
            return value
    return int(value) if isinstance(value, float) and value.is_integer() else value
