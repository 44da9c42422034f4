"""Error messages that every layer shares."""

import difflib
from collections.abc import Iterable
from typing import Any


def describe_unknown_name(kind: str, name: Any, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    return f"Unknown {kind} {name!r}. " + (
        f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(known)}."
    )
