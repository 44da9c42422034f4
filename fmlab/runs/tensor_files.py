"""Nested tensors and JSON values as one safetensors file, written atomically and verified by a checksum."""

import json
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fmlab import migrations
from fmlab.files import DamagedFileError, write_atomically

SUFFIX = ".safetensors"


def _flatten(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """The JSON tree of `value`. Its tensors move to `tensors`, named by their path, such as "average/stem.weight"."""
    if isinstance(value, Tensor):
        real = torch.view_as_real(value) if value.is_complex() else value
        tensors[name] = real.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)  # unties weights
        return {"complex" if value.is_complex() else "tensor": name}
    if not isinstance(value, dict | list | tuple):
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    pairs = [[key, _flatten(item, f"{name}/{key}".lstrip("/"), tensors)] for key, item in items]
    return {"dict" if isinstance(value, dict) else "list" if isinstance(value, list) else "tuple": pairs}


def _unflatten(tree: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind in ("tensor", "complex"):
        return tensors[content] if kind == "tensor" else torch.view_as_complex(tensors[content])
    items = {key: _unflatten(item, tensors) for key, item in content}
    return items if kind == "dict" else list(items.values()) if kind == "list" else tuple(items.values())


def _update_checksum(checksum: int, name: str, tensor: Tensor) -> int:
    checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)


def save_tensors(path: Path, content: Any) -> None:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_flatten(content, "", tensors))
    checksum = zlib.crc32(tree.encode())
    for name in sorted(tensors):
        checksum = _update_checksum(checksum, name, tensors[name])
    with write_atomically(path) as file:
        file.write(save(tensors, {"tree": tree, "crc32": str(checksum)}))


def load_tensors(path: Path, keys: Collection[str] | None = None) -> Any:
    """The content, or only these `keys` of a dict. Raises DamagedFileError unless the whole file is intact."""
    path = migrations.find_tensor_file(path)
    if path.suffix != SUFFIX:
        return migrations.load_torch_file(path, keys)
    tensors = {}
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            checksum = zlib.crc32(metadata["tree"].encode())
            for name in sorted(file.keys()):
                tensor = file.get_tensor(name)
                checksum = _update_checksum(checksum, name, tensor)
                if keys is None or name.partition("/")[0] in keys:
                    tensors[name] = tensor.clone()  # releases the memory map: Windows cannot delete a mapped file
        is_intact = metadata["crc32"] == str(checksum)
    except (SafetensorError, OSError, KeyError, RuntimeError) as error:
        raise DamagedFileError(path, f"{type(error).__name__}: {error}") from error
    if not is_intact:
        raise DamagedFileError(path, "its checksum does not match")
    tree = json.loads(metadata["tree"])
    if keys is not None:
        tree = {"dict": [pair for pair in tree.get("dict", []) if pair[0] in keys]}
    return _unflatten(tree, tensors)


def is_intact_tensor_file(path: Path) -> bool:
    try:
        load_tensors(path, ())
    except DamagedFileError:
        return False
    return True
