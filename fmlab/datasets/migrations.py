"""Finds the store that release 0.1.0 prepared from a source. `fmlab.migrations` converts its metadata."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fmlab.datasets.bit_depth import FULL_RANGE
from fmlab.datasets.scanning import READER_VERSION, iter_with_splits, measure_value_range
from fmlab.datasets.sources import Source
from fmlab.datasets.store import get_store_directory, is_finished, open_store, read_metadata, update_metadata
from fmlab.files import format_path
from fmlab.runtime.progress import log_info


def find_version_1_store(name: str, key: list[Any], source: Source) -> Path | None:
    directory = get_store_directory(name, key)
    return directory if is_finished(directory) and _validate_version_1_store(directory, source) else None


def _validate_version_1_store(directory: Path, source: Source) -> bool:
    """Whether the store has the right split, labels and contrast. Runs depend on such a store, so it stays in use."""
    metadata = read_metadata(directory)
    if metadata.get("reader_version") == READER_VERSION:
        return True
    log_info(f"Checking {format_path(directory)} against its source, once")
    stored = open_store(directory)
    index = source.index()
    skipped_names = {name for name, _ in metadata["skipped"]}
    labels: dict[str, list[int]] = {"train": [], "held_out": []}
    for entry, split in iter_with_splits(index):
        if entry.name not in skipped_names:
            labels[split].append(entry.label)
    stored_labels = {"train": stored.train.labels.tolist(), "held_out": stored.held_out.labels.tolist()}
    if labels != stored_labels or index.classes != stored.classes:
        return False
    non_jpeg_entries = (entry for entry in index.iter_entries() if not entry.name.lower().endswith((".jpg", ".jpeg")))
    if not index.side and measure_value_range(non_jpeg_entries, index.total) != FULL_RANGE:
        return False
    with suppress(OSError):  # a read-only store is checked each time
        update_metadata(directory, reader_version=READER_VERSION)
    return True
