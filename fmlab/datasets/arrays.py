"""Series, fields and volumes as data sets. Every pass over the data is in chunks, so it may exceed memory."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fmlab.codecs import Channels
from fmlab.codecs.channels import move_channels_first
from fmlab.codecs.spectrum import compute_band_power
from fmlab.datasets.dataset import UNLABELLED, Dataset, Split, draw_held_out_mask, index_labels
from fmlab.datasets.locks import lock_directory
from fmlab.datasets.store import SPLITS, StoreWriter, get_store_directory, is_finished, open_store
from fmlab.runtime.randomness import split_range

MIN_EXAMPLES = 10
MAX_AXIS_LENGTH = 4096  # the preconditioning holds a square matrix for each axis
MAX_CHANNELS = 1024
MAX_BYTES_IN_MEMORY = 2**30  # larger data is packed into a store on disk
CHUNK_VALUES = 2**22
KINDS = {1: "series", 2: "fields", 3: "volumes"}


def infer_channel_axis(shape: tuple[int, ...]) -> int | None:
    """(N, T, C) or (N, C, *sizes), unless the sizes clearly imply another layout."""
    _, first, *others = shape
    if not others:
        return None
    last = others[-1]
    if len(others) == 1:
        return None if first == last >= 16 else 1 if first <= 8 and last >= 4 * first else -1
    return -1 if last <= 8 and min(first, *others[:-1]) >= max(8, 4 * last) else 1


def find_integers(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Which values are whole numbers. A float too large for `dtype` to hold a fraction does not count."""
    limit = 2.0 ** (np.finfo(dtype).nmant - 1) if dtype.kind == "f" else math.inf
    return (values == values.round()) & (abs(values) < limit)


def _iterate_chunks(array: np.ndarray) -> Iterator[slice]:
    for rows in split_range(range(len(array)), max(1, CHUNK_VALUES // math.prod(array.shape[1:]))):
        yield slice(rows.start, rows.stop)


def _fit_codec(array: np.ndarray, held_out: np.ndarray) -> tuple[Channels, str]:
    """The codec of the training examples, and a fingerprint of all."""
    channel_axis = infer_channel_axis(array.shape)
    examples = move_channels_first(array, channel_axis)
    channel_count, *sizes = examples.shape[1:]
    if max(sizes) > MAX_AXIS_LENGTH or channel_count > MAX_CHANNELS:
        raise ValueError(
            f"An array of shape {array.shape} has {channel_count:,} channels of size {tuple(sizes)}. The limits are "
            f"{MAX_CHANNELS:,} channels and {MAX_AXIS_LENGTH:,} values an axis: split it into windows."
        )
    pivot = examples[0].reshape(channel_count, -1)[:, :1].astype(np.float64)  # sums about it do not cancel
    total, square_total = np.zeros((2, channel_count))
    is_integer = np.ones(channel_count, bool)
    lowest, highest = pivot[:, 0], pivot[:, 0]
    digest = hashlib.sha256(repr(array.shape).encode())
    for rows in _iterate_chunks(array):
        values = examples[rows].astype(np.float64, order="C").reshape(-1, channel_count, math.prod(sizes))
        if not (is_finite := np.isfinite(values).all((1, 2))).all():
            raise ValueError(f"Example {rows.start + is_finite.argmin():,} holds NaN or infinity. Fill it or drop it.")
        digest.update(values.data)
        is_integer &= find_integers(values, array.dtype).all((0, 2))
        lowest, highest = np.minimum(lowest, values.min((0, 2))), np.maximum(highest, values.max((0, 2)))
        deviations = values[~held_out[rows]] - pivot
        total += deviations.sum((0, 2))
        square_total += np.square(deviations).sum((0, 2))
    count = (~held_out).sum() * math.prod(sizes)
    variance = square_total / count - (total / count) ** 2
    if not (variance > 0).all():
        raise ValueError(f"Channel {(variance > 0).argmin()} is constant, so it has no density. Drop it.")
    mean, std = pivot[:, 0] + total / count, np.sqrt(variance + is_integer / 12)
    dtype = "int64" if is_integer.all() else np.promote_types(array.dtype, np.float32).name
    ranges = [
        [int(low), int(high)] if flag else None for flag, low, high in zip(is_integer, lowest, highest, strict=True)
    ]
    codec = Channels(examples.shape[1:], mean.tolist(), std.tolist(), channel_axis, dtype, ranges)
    subset = array[:: max(1, array.size // CHUNK_VALUES)]
    band_power = compute_band_power(torch.from_numpy(codec.pack(subset))).mean((0, 1))
    return replace(codec, band_power=band_power.tolist()), digest.hexdigest()[:16]


def _describe_layout(codec: Channels) -> str:
    channel_count, *sizes = codec.shape
    axes = {1: ["T"], 2: ["H", "W"], 3: ["D", "H", "W"]}[len(sizes)]
    layout = ["N", *["C"] * (codec.channel_axis == 1), *axes, *["C"] * (codec.channel_axis == -1)]
    channels = f"{channel_count:,} channel{'s' * (channel_count > 1)}"
    return f"Read as ({', '.join(layout)}): {KINDS[len(sizes)]} of {' x '.join(map(str, sizes))}, with {channels}."


def build_array_dataset(name: str, array: np.ndarray, labels: Any) -> Dataset:
    """`array` holds N examples with 1 to 3 spatial axes, and perhaps a channel axis."""
    if not 2 <= array.ndim <= 5 or array.dtype.kind not in "biuf" or not array.size:
        advice = " Stack the real and imaginary parts as channels." if array.dtype.kind == "c" else ""
        raise ValueError(f"Arrays must be real, with 2 to 5 axes; got {array.dtype} of shape {array.shape}.{advice}")
    if len(array) < MIN_EXAMPLES:
        raise ValueError(f"{name} has {len(array)} examples on its first axis; training needs {MIN_EXAMPLES} or more.")
    indices, classes = index_labels(labels, len(array))
    held_out = draw_held_out_mask(len(array))
    codec, fingerprint = _fit_codec(array, held_out)
    notes, masks = [_describe_layout(codec)], (~held_out, held_out)
    if 4 * array.size <= MAX_BYTES_IN_MEMORY:
        chunks = [(rows, codec.pack(array[rows])) for rows in _iterate_chunks(array)]
        train, held = (Split(np.concatenate([x[mask[rows]] for rows, x in chunks]), indices[mask]) for mask in masks)
        return Dataset(name, codec, train, held, fingerprint, classes, notes=notes)
    directory = get_store_directory("array", [fingerprint, codec.dtype])
    with lock_directory(directory):
        if not is_finished(directory):
            with StoreWriter(directory, codec, len(array)) as writer:
                for rows in () if any(writer.counts.values()) else _iterate_chunks(array):  # counts are all or none
                    packed = codec.pack(array[rows])
                    for split, mask in zip(SPLITS, masks, strict=True):
                        writer.append(split, packed[mask[rows]], np.full(mask[rows].sum(), UNLABELLED))
                writer.finish(name=name, fingerprint=fingerprint, classes=[], mirror=False, notes=notes)
    stored = replace(open_store(directory), name=name)  # it has no labels, so that one copy serves every use
    train, held = (
        Split(split.rows, indices[mask]) for split, mask in zip((stored.train, stored.held_out), masks, strict=True)
    )
    return replace(stored, train=train, held_out=held, classes=classes, source=None) if classes else stored
