"""Reads the `Args:` section of a docstring, for the command line's help."""

import inspect
import re
from typing import Any


def parse_argument_docs(function: Any) -> dict[str, str]:
    """Each documented argument's description, on one line."""
    section = (inspect.getdoc(function) or "").partition("Args:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^ {4}(\w[\w, ]*): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for names, text in entries for name in names.split(", ")}
