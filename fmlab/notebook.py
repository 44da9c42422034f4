"""Make a notebook behave the same in JupyterLab, under papermill and under test."""

import ast
import os
from pathlib import Path
from typing import Any

from IPython import get_ipython

from fmlab.config.literals import parse_literal
from fmlab.config.request import PARAMETERS
from fmlab.messages import describe_unknown_name

INJECTED = "# Parameters\n"  # how papermill's cell begins
PATHS = ("data", "run", "reflow", "init", "source", "photos", "table")


def _list_assigned_names(cell: str) -> list[str]:
    statements = (node for node in ast.parse(cell).body if isinstance(node, ast.Assign))
    return [target.id for node in statements for target in node.targets if isinstance(target, ast.Name)]


def _parse_parameter(name: str, value: Any) -> Any:
    parsed = parse_literal(value)
    if name not in PATHS or parsed is None:
        return parsed
    if not isinstance(value, str):  # the typed text is lost: 2027_01_06 arrives as 20270106, and 1.10 as 1.1
        raise ValueError(
            f"{name} is a path, but papermill converted it to the {type(value).__name__} {value!r}. "
            f"Pass it unconverted, with -r {name} in place of -p {name}."
        )
    return value


def collect_settings() -> dict[str, Any]:
    """The notebook's variables that `train` takes as settings or options."""
    variables = shell.user_ns if (shell := get_ipython()) else {}
    return {name: variables[name] for name in PARAMETERS if name in variables}


def setup() -> None:
    """Call it first, after the parameters cell.

    It refuses misspelt papermill parameters and paths that papermill converted to numbers, parses "false" and "1e-4",
    and moves from notebooks/ to the directory with data/ and outputs/.
    """
    if Path.cwd().name == "notebooks":
        os.chdir("..")
    if (shell := get_ipython()) is None:
        return
    cells = shell.user_ns["In"]
    for defaults, injected in zip(cells, cells[1:], strict=False):
        for name in _list_assigned_names(injected) if injected.startswith(INJECTED) else ():
            if name not in (known := _list_assigned_names(defaults)):
                raise ValueError(describe_unknown_name("parameter", name, known))
            shell.user_ns[name] = _parse_parameter(name, shell.user_ns[name])
