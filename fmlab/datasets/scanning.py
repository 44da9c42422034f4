"""Passes over the files of an image source."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, chain

import numpy as np

from fmlab.datasets.bit_depth import FULL_RANGE, HighDepthImage, ValueRange, choose_value_range
from fmlab.datasets.dataset import draw_held_out_mask
from fmlab.datasets.sources import Entry, Index
from fmlab.runtime.progress import Progress

CHUNK = 16
READER_VERSION = 2  # part of a store's key: increment it when the same files would give other rows, labels or splits


def iter_with_splits(index: Index) -> Iterator[tuple[Entry, str]]:
    is_drawn = np.zeros(index.total, bool) if index.has_split else draw_held_out_mask(index.total)
    for entry, drawn in zip(index.iter_entries(), is_drawn, strict=True):
        yield entry, "held_out" if entry.held_out or drawn else "train"


def map_in_parallel[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """map() on all cores, in bounded memory. Threads suffice: Pillow decodes and resizes without the GIL."""
    chunks = (map(function, chunk) for chunk in batched(items, CHUNK))
    core_count = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    with ThreadPoolExecutor(core_count) as pool:
        if sys.version_info >= (3, 14):
            yield from chain.from_iterable(pool.map(list, chunks, buffersize=3 * core_count))
        else:
            for window in batched(chunks, 8 * core_count):
                yield from chain.from_iterable(pool.map(list, window))


def measure_value_range(entries: Iterable[Entry], total: int) -> ValueRange:
    """One scale for all the images of more than 8 bits."""

    def measure_extremes(entry: Entry) -> tuple[int, ...]:
        with suppress(Exception):  # an unreadable file is reported when the store is written
            image = entry.open(1)
            if isinstance(image, HighDepthImage):
                return int(image.values.min()), int(image.values.max())
        return ()

    extremes: set[int] = set()
    progress = Progress("Measuring the pixel range", total)
    for count, values in enumerate(map_in_parallel(measure_extremes, entries), 1):
        extremes.update(values)
        progress.update(count)
    return choose_value_range(min(extremes), max(extremes)) if extremes else FULL_RANGE
