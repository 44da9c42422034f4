"""The layout of a run directory. docs/formats.md describes it."""

import itertools
import json
import os
import re
import shutil
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fmlab.config.settings import Settings
from fmlab.datasets import Dataset
from fmlab.files import DamagedFileError, compute_digest, format_path, hold_lock, write_atomically
from fmlab.migrations import find_tensor_file
from fmlab.pictures import encode_png
from fmlab.runs import schema
from fmlab.runs.metadata import (
    FILE_NAMES,
    has_metadata,
    is_metadata_intact,
    is_source_available,
    read_metadata,
    write_metadata,
)
from fmlab.runs.model_record import DataRecord, ModelRecord
from fmlab.runs.tensor_files import SUFFIX, is_intact_tensor_file, load_tensors, save_tensors

CHECKPOINTS_KEPT = 2
LABELS_FILE = f"labels{SUFFIX}"
MODEL_KEYS = ("step", "average", "best", "skip", "probe", "source_rows")  # all that sampling needs
LOG_KEYS = {"step", "loss", "held_out", "lr", "seconds"}


def _find_unused_path(directory: Path, first_name: str, numbered_name: str) -> Path:
    names = itertools.chain([first_name], map(numbered_name.format, itertools.count(2)))
    return next(directory / name for name in names if not (directory / name).exists())


class Run:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.folder = Path(directory).expanduser().absolute()

    def __repr__(self) -> str:
        return f"Run({str(self)!r})"

    def __str__(self) -> str:
        return format_path(self.folder)

    def __fspath__(self) -> str:
        return str(self.folder)

    def exists(self) -> bool:
        return has_metadata(self.folder)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the right to write."""
        foreign = self.folder.is_file() or any(not path.name.startswith(".") for path in self.folder.glob("*"))
        if foreign and not self.exists():
            self.reject_orphaned_weights()
            raise FileExistsError(f"{self} already holds files and is not a run. Choose another directory for run.")
        self.folder.mkdir(parents=True, exist_ok=True)
        with hold_lock(self.folder / ".lock", f"training {self}", blocking=False):
            yield

    def reject_orphaned_weights(self) -> None:
        if not self.exists() and self.has_weight_files():
            raise FileNotFoundError(
                f"{self} has weights but no run.json. Restore it from a backup: they cannot be loaded without it."
            )

    @property
    def metadata(self) -> dict[str, Any]:
        return read_metadata(self.folder)

    @property
    def settings(self) -> Settings:
        return Settings(**schema.SETTINGS.to_attributes(self.metadata["settings"]))

    @property
    def record(self) -> ModelRecord:
        return ModelRecord.from_json(self.metadata)

    @property
    def requested_settings(self) -> dict[str, Any]:
        """What the call that started the run named."""
        return schema.SETTINGS.to_attributes(self.metadata["requested"])

    def save_metadata(self, settings: Settings, requested_settings: dict[str, Any], data: Dataset) -> None:
        content = ModelRecord(settings, DataRecord.of(data)).to_json()
        write_metadata(self.folder, content | {"requested": schema.SETTINGS.to_keys(requested_settings)})
        if settings.labels:  # those that came as an array could not be found again
            save_tensors(self.folder / LABELS_FILE, [torch.tensor(s.labels) for s in (data.train, data.held_out)])

    def repair_metadata(self, data: Dataset) -> None:
        """Rewrite run.json and the labels if they are damaged, or if `data`, the run's own, has moved."""
        metadata, settings = self.metadata, self.settings
        stored_source = metadata["data"]["source"]
        has_labels = not settings.labels or is_intact_tensor_file(self.folder / LABELS_FILE)
        has_moved = data.source and stored_source and not is_source_available(stored_source)
        if has_moved or not has_labels or not is_metadata_intact(self.folder):
            self.save_metadata(settings, self.requested_settings, replace(data, source=data.source or stored_source))

    def read_labels(self) -> list[np.ndarray]:
        try:
            return [labels.numpy() for labels in load_tensors(self.folder / LABELS_FILE)]
        except DamagedFileError as error:
            # Not a ValueError, which callers take to mean that the data is not this run's.
            raise OSError(f"{error} Repeat the call to train, which writes it again.") from None

    def _get_path(self, kind: str, step: int) -> Path:
        return self.folder / kind / f"step-{step:08d}{'.png' if kind == 'samples' else SUFFIX}"

    def _list_files(self, kind: str) -> dict[int, Path]:
        """By ascending step. A file with any name that a run would not give it is ignored."""
        paths = set((self.folder / kind).glob("*"))
        steps = {int(match[1]) for path in paths if (match := re.match(r"step-([0-9]+)", path.name))}
        expected = {step: find_tensor_file(self._get_path(kind, step)) for step in sorted(steps)}
        return {step: path for step, path in expected.items() if path in paths}

    def log(self) -> list[dict[str, Any]]:
        """The intact lines. A line truncated by a kill has no newline, and is omitted."""
        path, lines = self.folder / "log.jsonl", []
        for text in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
            with suppress(ValueError):
                if isinstance(line := json.loads(text), dict) and line.keys() >= LOG_KEYS:
                    lines.append(line)
        return lines

    def append_log(self, line: dict[str, Any]) -> None:
        with (self.folder / "log.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")

    def save_checkpoint(self, step: int, state: dict[str, Any]) -> None:
        save_tensors(self._get_path("checkpoints", step), state)
        for path in list(self._list_files("checkpoints").values())[:-CHECKPOINTS_KEPT]:
            path.unlink()

    def list_checkpoint_steps(self) -> list[int]:
        return list(self._list_files("checkpoints"))

    def has_weight_files(self) -> bool:
        return bool(self.list_checkpoint_steps() or self.snapshot_steps())

    def read_state(self, kind: str, step: int, keys: Collection[str] | None = None) -> dict[str, Any]:
        """One of the "checkpoints" or "snapshots", or only its `keys`. Raises DamagedFileError unless it is intact."""
        required = {"step", "average", "skip"} if keys is None or "average" in keys else {"step"}
        required |= {"seconds"} if kind == "checkpoints" else set()  # a snapshot has no loop position
        state = load_tensors(path := find_tensor_file(self._get_path(kind, step)), keys and required | set(keys))
        if not isinstance(state, dict) or not required <= state.keys() or state["step"] != step:
            raise DamagedFileError(path, f"its content is not that of {kind}/{path.name}")
        return state

    def find_newest_state(
        self, kind: str, keys: Collection[str] | None = None, after_step: int = 0
    ) -> dict[str, Any] | None:
        """The newest intact file above `after_step`, as `read_state` gives it. Each damaged one causes a warning."""
        for step in reversed([step for step in self._list_files(kind) if step > after_step]):
            try:
                return self.read_state(kind, step, keys)
            except DamagedFileError as error:
                warnings.warn(f"{error} It is skipped.", stacklevel=2)
        return None

    def read_newest_checkpoint(self) -> dict[str, Any] | None:
        """The newest intact checkpoint."""
        return self.find_newest_state("checkpoints")

    def find_newest_model(self) -> tuple[str, dict[str, Any]]:
        """The kind of file that holds the newest intact weights, and its MODEL_KEYS."""
        checkpoint = self.find_newest_state("checkpoints", MODEL_KEYS)
        if snapshot := self.find_newest_state("snapshots", MODEL_KEYS, checkpoint["step"] if checkpoint else 0):
            warnings.warn(
                f"{self} has no intact checkpoint at step {snapshot['step']:,} or later. "
                f"Opening the snapshot at step {snapshot['step']:,}.",
                stacklevel=2,
            )
            return "snapshots", snapshot
        if checkpoint:
            return "checkpoints", checkpoint
        if self.has_weight_files():
            raise ValueError(
                f"Every checkpoint and snapshot in {self} is damaged or unreadable. "
                "Restore one from a backup, or train in a new run directory."
            )
        raise ValueError(f"{self} has no checkpoint or snapshot yet. Repeat the call that started it.")

    def rewind(self, step: int) -> None:
        """Prepare to train from the checkpoint at `step`. Weights that are in the way are moved, never deleted."""
        for other_step, path in self._list_files("checkpoints").items():
            # A later one was unreadable, perhaps only temporarily. A damaged earlier one is not ours to prune.
            if other_step > step or (other_step < step and not self._is_intact_checkpoint(other_step)):
                path.rename(_find_unused_path(path.parent, f"{path.stem}.damaged", f"{path.stem}-{{}}.damaged"))
        if any(snapshot_step > step for snapshot_step in self.snapshot_steps()):
            self._archive_snapshots(step)
        lines = [json.dumps(line) + "\n" for line in self.log() if line["step"] <= step]
        with write_atomically(self.folder / "log.jsonl") as file:
            file.write("".join(lines).encode())
        for path in [*self.folder.glob(".*.partial"), *self.folder.glob("*/.step-*.partial")]:
            path.unlink()

    def _is_intact_checkpoint(self, step: int) -> bool:
        with suppress(DamagedFileError):
            return bool(self.read_state("checkpoints", step, ["step"]))
        return False

    def _archive_snapshots(self, after_step: int) -> None:
        """Move later snapshots to a run directory of their own: training again may not reproduce them."""
        archive = Run(_find_unused_path(self.folder / "superseded", "1", "{}"))
        archive.folder.mkdir(parents=True)
        for name in (*FILE_NAMES, find_tensor_file(self.folder / LABELS_FILE).name, "log.jsonl"):
            with suppress(FileNotFoundError):
                shutil.copyfile(self.folder / name, archive.folder / name)
        for kind in ("samples", "snapshots"):
            (archive.folder / kind).mkdir()
            for step, path in self._list_files(kind).items():
                if step > after_step:
                    path.rename(archive.folder / kind / path.name)
        warnings.warn(
            f"Training resumes at step {after_step:,}. Later snapshots were moved to {archive}, "
            "which fmlab.load opens.",
            stacklevel=2,
        )

    def save_snapshot(self, step: int, model: dict[str, Any], picture: Image.Image | None) -> None:
        save_tensors(self._get_path("snapshots", step), model)
        if picture:
            with write_atomically(self._get_path("samples", step)) as file:
                file.write(encode_png(picture))

    def snapshot_steps(self) -> list[int]:
        return list(self._list_files("snapshots"))

    def read_snapshot(self, step: int) -> dict[str, Any]:
        if step not in self.snapshot_steps():
            raise ValueError(f"{self} has no snapshot at step {step}; it has {self.snapshot_steps()}.")
        try:
            return self.read_state("snapshots", step)
        except DamagedFileError as error:
            raise ValueError(f"{error} Restore it from a backup, or choose from {self.snapshot_steps()}.") from None

    def list_previews(self) -> list[Path]:
        """The sample grids, oldest first."""
        return list(self._list_files("samples").values())

    @property
    def scores_directory(self) -> Path:
        return self.folder / "scores"

    def get_derived_path(self, kind: str, key: Any) -> Path:
        """Where tensors that are computed from the run, like a fitted solver, are kept."""
        return self.folder / kind / f"{compute_digest(key)}{SUFFIX}"
