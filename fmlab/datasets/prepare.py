"""Decode and resize a source of image files into a store: once, on all cores, resumably."""

import hashlib
import os
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from fmlab.codecs import Pixels
from fmlab.datasets.bit_depth import HighDepthImage
from fmlab.datasets.dataset import Dataset
from fmlab.datasets.images import MIN_SIZE, ImageSize, Resize, convert_to_rgb, get_height_width, resize_image
from fmlab.datasets.locks import lock_directory
from fmlab.datasets.migrations import find_version_1_store
from fmlab.datasets.scanning import READER_VERSION, iter_with_splits, map_in_parallel, measure_value_range
from fmlab.datasets.sources import Entry, Index, Source, find_source
from fmlab.datasets.store import (
    StoreWriter,
    get_store_directory,
    is_finished,
    open_store,
)
from fmlab.files import format_path
from fmlab.runtime.progress import Progress, log_info

DEFAULT_SIZE = 64
COMMIT_SECONDS = 5.0
DRAFT_MARGIN = 4  # a JPEG is decoded at no less than this many times the final size


def prepare_images(path: Path, size: ImageSize | None, resize: Resize) -> Dataset:
    source = find_source(path)
    # Adding, removing, renaming or touching any file changes the key, so a stale store is never served.
    listing = hashlib.sha256()
    for file in source.files:
        status = os.stat(os.path.join(source.root, file))
        listing.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    name = path.resolve().stem
    key = [listing.hexdigest(), size, resize]
    directory = get_store_directory(name, [*key, READER_VERSION])
    if not is_finished(directory):
        if earlier_directory := find_version_1_store(name, key, source):
            return open_store(earlier_directory)
        with lock_directory(directory):  # other ranks wait here, and then find the store
            if not is_finished(directory):
                _write_store(source, directory, name, size, resize)
    return open_store(directory)


def _choose_default_size(index: Index) -> ImageSize:
    """Small images keep their size if the first is square, or if the first hundred have one size."""
    sizes = []
    for entry in islice(index.iter_entries(), 100):
        with suppress(Exception):  # an unreadable file is reported when the store is written
            sizes.append(entry.open(None).size)
        if sizes and max(sizes[-1]) > DEFAULT_SIZE:
            break
    if not sizes or max(sizes[0]) > DEFAULT_SIZE:
        return DEFAULT_SIZE
    width, height = sizes[0]
    if width == height:
        return width
    return (height, width) if len(set(sizes)) == 1 and min(height, width) >= MIN_SIZE else DEFAULT_SIZE


def _append_images(writer: StoreWriter, index: Index, size: ImageSize, resize: Resize) -> None:
    """Append the remaining images. While the value range is unknown, stop at the first one of more than 8 bits."""
    state = writer.position
    value_range = state.get("value_range")
    # The box protocol is ImageNet's own, so it sees every pixel.
    draft_size = DRAFT_MARGIN * max(get_height_width(size)) if resize == "crop" else None

    def read_pixels(item: tuple[Entry, str]) -> tuple[Entry, str, np.ndarray | Exception | None]:
        entry, split = item
        try:
            image = entry.open(draft_size)
            if isinstance(image, HighDepthImage):
                if value_range is None:
                    return entry, split, None
                image = image.to_8_bits(value_range)
            return entry, split, resize_image(convert_to_rgb(image), size, resize)
        except Exception as error:  # decoders raise many kinds on damaged files
            return entry, split, error

    progress = Progress("Preparing", index.total, state["done"], COMMIT_SECONDS)
    for entry, split, result in map_in_parallel(read_pixels, islice(iter_with_splits(index), state["done"], None)):
        if result is None:
            return
        if isinstance(result, Exception):
            state["skipped"].append([entry.name, f"{type(result).__name__}: {result}"])
        else:
            writer.append(split, result[None], [entry.label])
            state["content"] = hashlib.sha256(f"{state['content']}{split}".encode() + result.tobytes()).hexdigest()
        state["done"] += 1
        if progress.update(state["done"]):
            writer.commit(state)


def _write_store(source: Source, directory: Path, name: str, size: ImageSize | None, resize: Resize) -> None:
    index = source.index()
    size = size or index.side or _choose_default_size(index)
    height, width = get_height_width(size)
    if index.side and max(height, width) > index.side:
        raise ValueError(f"{source.root} holds images of {index.side} pixels, too small for size {size}.")
    notes = list(source.notes)
    with StoreWriter(directory, Pixels((3, height, width)), index.total) as writer:
        state = writer.position = writer.position or {"done": 0, "content": "", "skipped": []}
        log_info(f"Preparing {index.total - state['done']:,} images at {height} x {width} in {format_path(directory)}")
        _append_images(writer, index, size, resize)
        if state["done"] < index.total:  # so 8-bit data never pays for this second pass
            state["value_range"] = measure_value_range(index.iter_entries(), index.total)
            _append_images(writer, index, size, resize)
        skipped = state["skipped"]
        names = ", ".join(ascii(file) if not file.isprintable() else file for file, _ in skipped[:10])
        if not writer.counts["train"]:
            reason = f" Unreadable: {names} ({skipped[0][1]})." if skipped else ""
            raise ValueError(f"{source.root} has no usable training image.{reason}")
        if "value_range" in state:
            low, high = state["value_range"]
            notes.append(f"In images of more than 8 bits, values {low:,} to {high:,} were scaled to 0 to 255.")
        if skipped:
            more = f", … (all are listed in {directory / 'store.json'})" if len(skipped) > 10 else ""
            notes.append(f"Unreadable files were skipped ({len(skipped):,}): {names}{more}")
        writer.finish(
            name=name,
            fingerprint=state["content"][:16],
            classes=index.classes,
            mirror=True,
            notes=notes,
            resize=resize,
            skipped=skipped,
            reader_version=READER_VERSION,
        )
