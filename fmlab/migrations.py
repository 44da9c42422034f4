"""Everything that reads format 1. Old files are converted as they are read, and never rewritten for that."""

import copy
import pickle
from pathlib import Path
from typing import Any

import torch

from fmlab.files import DamagedFileError, verify_archive

TORCH_SUFFIX = ".pt"


def _migrate_codec(holder: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has `units`, with no type."""
    units = holder["units"]
    codec = {"type": "columns" if "whiten" in units else "pixels", **units}
    return {key: value for key, value in holder.items() if key != "units"} | {"codec": codec}


def migrate_store(metadata: dict[str, Any]) -> dict[str, Any]:
    return _migrate_codec(metadata) | {"format": 2} if metadata["format"] == 1 else metadata


def migrate_run(metadata: dict[str, Any]) -> dict[str, Any]:
    """Raises KeyError or TypeError if the content is not that of a run."""
    if metadata["format"] != 1:
        return metadata
    data = _migrate_codec(metadata["data"])
    return {"format": 2, "settings": metadata["settings"], "requested": metadata["asked"], "data": data}


def find_tensor_file(path: Path) -> Path:
    """`path`, unless only the format 1 file of that name exists."""
    previous = path.with_suffix(TORCH_SUFFIX)
    return previous if previous.exists() and not path.exists() else path


def load_torch_file(path: Path, keys: Any) -> Any:
    """As `load_tensors`, for a format 1 file. No code in it can run."""
    verify_archive(path)  # torch.load ignores the CRCs
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
        raise DamagedFileError(path, f"torch.load raised {type(error).__name__}") from error
    if keys is not None and isinstance(content, dict):
        content = {key: value for key, value in content.items() if key in keys}
    return copy.deepcopy(content)  # releases the memory map: Windows cannot delete a mapped file
