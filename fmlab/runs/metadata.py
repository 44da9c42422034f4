"""A run's run.json. No weights load without it, so it has a checksum and a backup."""

import json
import warnings
from pathlib import Path
from typing import Any

from fmlab.datasets import builtin
from fmlab.files import DamagedFileError, compute_digest, read_versioned, write_json
from fmlab.migrations import migrate_run
from fmlab.runs.schema import FORMAT

FILE_NAMES = ("run.json", "run.backup.json")


def has_metadata(run_directory: Path) -> bool:
    return any((run_directory / name).is_file() for name in FILE_NAMES)


def _compute_checksum(metadata: dict[str, Any]) -> str:
    """It excludes the data's source, which may be edited: the data's fingerprint verifies that."""
    return compute_digest([metadata["settings"], metadata["requested"], metadata["data"] | {"source": None}])


def _read_file(path: Path) -> dict[str, Any]:
    stored = read_versioned(path, FORMAT)
    try:
        metadata = migrate_run(stored)
        checksum = _compute_checksum(metadata)
    except (KeyError, TypeError) as error:
        raise DamagedFileError(path, f"it lacks {error}") from error
    if stored["format"] == FORMAT and stored.get("checksum") != checksum:
        raise DamagedFileError(path, "its checksum does not match")
    return metadata


def is_metadata_intact(run_directory: Path) -> bool:
    try:
        return bool(_read_file(run_directory / FILE_NAMES[0]))
    except (ValueError, FileNotFoundError):
        return False


def is_source_available(source: str) -> bool:
    return source in builtin.NAMES or Path(source).exists()


def read_metadata(run_directory: Path) -> dict[str, Any]:
    path, backup_path = (run_directory / name for name in FILE_NAMES)
    try:
        return _read_file(path)
    except (ValueError, FileNotFoundError) as error:  # a damaged format number looks like a newer format
        problem = str(error) if path.exists() else f"{path} is missing."
    try:
        metadata = _read_file(backup_path)
    except (DamagedFileError, FileNotFoundError):
        raise ValueError(f"{problem} Restore it from a backup: the weights cannot be loaded without it.") from None
    warnings.warn(f"{problem} Using {backup_path.name}.", stacklevel=2)
    return metadata


def write_metadata(run_directory: Path, content: dict[str, Any]) -> None:
    metadata = json.loads(json.dumps({"format": FORMAT, **content}))
    for name in FILE_NAMES:
        write_json(run_directory / name, metadata | {"checksum": _compute_checksum(metadata)})
