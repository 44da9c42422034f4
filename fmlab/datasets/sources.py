"""Collections of image files: photo directories, and ImageNet in the forms that people have it.

A source lists its files cheaply, which is enough to recognise its store. Only preparation calls `index`.
"""

import io
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fmlab.datasets.bit_depth import HighDepthImage
from fmlab.datasets.dataset import UNLABELLED
from fmlab.datasets.images import decode_image
from fmlab.datasets.splits import ARCHIVE, find_validation_archives, find_validation_images, split_images

# HEIC is listed so that such photos are reported as unreadable and not passed over in silence.
IMAGE_FILE = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|p[pg]m|avif|hei[cf])$", re.IGNORECASE)
NUMBERED_SHARD = re.compile(r"(?P<prefix>.*-)(?P<number>\d+)-of-(?P<count>\d+)(-\w+)?\.parquet", re.IGNORECASE)
DOWNSAMPLED_BATCH_COUNT = 10

ImageReader = Callable[[int | None], Image.Image | HighDepthImage]
"""Takes the least size needed, as `decode` does."""


class Entry(NamedTuple):
    name: str
    label: int
    held_out: bool
    open: ImageReader


class Index(NamedTuple):
    total: int
    classes: list[str] | list[int]
    iter_entries: Callable[[], Iterator[Entry]]
    has_split: bool
    side: int | None = None
    """The images' size, where the source is already downsampled."""


@dataclass(frozen=True)
class Source:
    root: Path
    files: list[str]
    """Relative to `root`."""
    index: Callable[[], Index]
    notes: tuple[str, ...]


def find_source(path: Path) -> Source:
    kaggle = (path / "ILSVRC/Data/CLS-LOC", path / "Data/CLS-LOC", path / "CLS-LOC")
    root = next((directory for directory in kaggle if directory.is_dir()), path)
    root, files = (
        (root.parent, [root.name]) if root.is_file() else (root, sorted(_walk_files(str(root), "", frozenset())))
    )

    def named(pattern: str) -> list[str]:
        matches = re.compile(rf"(.*/)?{pattern}", re.IGNORECASE).fullmatch
        return [file for file in others if matches(file)]

    images = [file for file in files if IMAGE_FILE.search(file)]
    others = [file for file in files if not IMAGE_FILE.search(file)]
    validation_archives = find_validation_archives(others)

    def build_source(index: Callable[..., Index], train: list[str], held_out: list[str], *notes: str) -> Source:
        return Source(root, train + held_out, partial(index, root, train, held_out), notes)

    if train := named(r"[^/]*img_train\.tar"):
        held_out = named(r"[^/]*img_val\.tar") or find_validation_images(images) or validation_archives
        _require_extracted(root, [file for file in held_out if not file.lower().endswith(".tar")])
        return build_source(partial(_index_files, class_depth=0), train, held_out)
    if train := named(r"train_data_batch_\d+\.npz"):
        _require_complete(root, _find_missing_batches(train))
        if held_out := named(r"val_data\.npz"):
            return build_source(_index_npz, train, held_out)
        _require_extracted(root, validation_archives)
        return build_source(_index_npz, train, [], "val_data.npz is missing, so training images were held out.")
    if train := named(r"train[^/]*\.parquet"):
        held_out = named(r"val[^/]*\.parquet") or named(r"test[^/]*\.parquet")
        _require_complete(root, _find_missing_shards(train + held_out))
        return build_source(_index_parquet, train, held_out)
    if packed := [file for file in named(r"n\d{8}\.tar") if not (root / file).with_suffix("").is_dir()]:
        raise ValueError(
            f"{root / packed[0]} is one of {len(packed)} classes that are still archives. "
            "Extract each into a directory of its name, or pass the one with the unextracted ILSVRC2012_img_train.tar."
        )
    if not images:
        found = (
            f"It holds {', '.join(others[:3])}{', …' * (len(others) > 3)}; unpack any archive."
            if others
            else "It is empty."
        )
        raise ValueError(f"{path} holds no images that fmlab can read. {found}")
    train, held_out, class_depth = split_images(images, validation_archives)
    _require_extracted(root, [file for file in held_out if not file.lower().endswith(".tar")])
    notes = []
    if unused := sorted(set(images).difference(train, held_out)):
        notes.append(f"Images outside both splits were left out ({len(unused):,}), such as {unused[0]!r}.")
    return build_source(partial(_index_files, class_depth=class_depth), train, held_out, *notes)


def _require_extracted(root: Path, validation_files: list[str]) -> None:
    if archive := next(filter(ARCHIVE.fullmatch, validation_files), None):
        raise ValueError(f"{root / archive} is the validation split, still archived. Extract it in its directory.")


def _find_missing_batches(files: list[str]) -> list[str]:
    present = {Path(file).name.lower() for file in files}
    expected = [f"train_data_batch_{number}.npz" for number in range(1, DOWNSAMPLED_BATCH_COUNT + 1)]
    return [name for name in expected if name not in present]


def _find_missing_shards(files: list[str]) -> list[str]:
    """Hugging Face numbers shards from train-00000-of-00294.parquet. Some other writers count from 1."""
    numbers_by_series: dict[tuple[str, str], set[int]] = {}
    for match in filter(None, map(NUMBERED_SHARD.fullmatch, files)):
        numbers_by_series.setdefault((match["prefix"], match["count"]), set()).add(int(match["number"]))
    missing = []
    for (prefix, count), numbers in numbers_by_series.items():
        first = int(int(count) in numbers)
        absent = sorted(set(range(first, first + int(count))) - numbers)
        missing += [f"{prefix}{number:0{len(count)}d}-of-{count}.parquet" for number in absent]
    return missing


def _require_complete(root: Path, missing_files: list[str]) -> None:
    if missing_files:
        names = ", ".join(missing_files[:10]) + (", …" if len(missing_files) > 10 else "")
        raise FileNotFoundError(f"The data set in {root} is incomplete. Missing files ({len(missing_files)}): {names}")


def _walk_files(directory: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Every visible file, following links but not their loops."""
    if (real := os.path.realpath(directory)) in ancestors:
        return
    for entry in os.scandir(directory):
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        if entry.is_dir():
            yield from _walk_files(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
        elif entry.is_file():
            yield prefix + entry.name


def _decode_span(file: Path, offset: int, size: int, at_least: int | None) -> Image.Image | HighDepthImage:
    with file.open("rb") as content:
        content.seek(offset)
        return decode_image(io.BytesIO(content.read(size)), at_least)


def _list_tar_spans(file: Path) -> list[tuple[str, int, int]]:
    """(name, offset, size) of each image. The training archive holds one inner archive per class."""
    spans = []
    try:
        with tarfile.open(file, "r:") as outer:
            for member in filter(tarfile.TarInfo.isfile, outer):
                if not member.name.endswith(".tar"):
                    spans.append((member.name.removeprefix("./"), member.offset_data, member.size))
                    continue
                with tarfile.open(fileobj=outer.extractfile(member), mode="r:") as inner:
                    directory, start = Path(member.name).stem, member.offset_data
                    spans += [(f"{directory}/{image.name}", start + image.offset_data, image.size) for image in inner]
    except tarfile.TarError as error:
        raise ValueError(f"{file} is truncated or is not a plain tar file ({error}).") from error
    return sorted(span for span in spans if IMAGE_FILE.search(span[0]))


def _index_files(root: Path, train: list[str], held_out: list[str], class_depth: int) -> Index:
    """Each split is image files or tar files. Component `class_depth` of a training image's path names its class."""
    spans = {file: _list_tar_spans(root / file) for file in train + held_out if not IMAGE_FILE.search(file)}

    def iter_images(files: Iterable[str]) -> Iterator[tuple[str, ImageReader]]:
        for file in files:
            if file in spans:
                yield from ((name, partial(_decode_span, root / file, *span)) for name, *span in spans[file])
            else:
                yield file, partial(decode_image, os.path.join(root, file))

    def get_class(name: str) -> str | None:
        return name.split("/")[class_depth] if name.count("/") > class_depth else None

    classes = sorted({class_name for name, _ in iter_images(train) if (class_name := get_class(name))})
    labels: dict[str | None, int] = {name: label for label, name in enumerate(classes)}

    def iter_entries() -> Iterator[Entry]:
        for name, read in iter_images(train):
            yield Entry(name, labels.get(get_class(name), UNLABELLED), False, read)
        for name, read in iter_images(held_out):
            # An archive and a directory nest their classes at different depths.
            candidates = (get_class(name), *reversed(name.split("/")[:-1]))
            yield Entry(name, next((labels[key] for key in candidates if key in labels), UNLABELLED), True, read)

    total = sum(len(spans[file]) if file in spans else 1 for file in train + held_out)
    return Index(total, classes, iter_entries, bool(held_out))


def _decode_planes(row: np.ndarray, at_least: int | None) -> Image.Image:
    side = round((len(row) / 3) ** 0.5)
    return Image.fromarray(row.reshape(3, side, side).transpose(1, 2, 0))


def _index_npz(root: Path, train: list[str], held_out: list[str]) -> Index:
    """Downsampled ImageNet: `data` has one row per image, as three colour planes, and `labels` count from 1."""

    def read(file: str, key: str) -> np.ndarray:
        try:
            with np.load(root / file) as archive:
                return np.asarray(archive[key])
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
            raise ValueError(f"{root / file} is truncated or has no `{key}` array ({error}).") from error

    def iter_entries() -> Iterator[Entry]:
        for file in labels:
            for number, (label, row) in enumerate(zip(labels[file], read(file, "data"), strict=True)):
                yield Entry(f"{Path(file).name}[{number}]", label - 1, file in held_out, partial(_decode_planes, row))

    if len({Path(file).name for file in train}) < len(train) or len(held_out) > 1:
        raise ValueError(f"{root} holds several downsampled sets. Give each size its own directory.")
    labels = {file: read(file, "labels").tolist() for file in train + held_out}
    classes = list(range(1, max(chain.from_iterable(labels.values())) + 1))
    side = round((read((held_out or train)[0], "data").shape[1] / 3) ** 0.5)
    return Index(sum(map(len, labels.values())), classes, iter_entries, bool(held_out), side)


def _index_parquet(root: Path, train: list[str], held_out: list[str]) -> Index:
    """Hugging Face shards: `image` is a struct whose `bytes` are the file, and `label` counts from 0."""
    import pyarrow.parquet as parquet

    def labels_of(file: Path) -> list[int]:
        with parquet.ParquetFile(file) as shard:
            if "image" not in (names := shard.schema_arrow.names):
                raise ValueError(f"{file} has no `image` column. For a table, pass the file and not its directory.")
            return (
                list(shard.read(["label"])["label"].to_pylist())
                if "label" in names
                else [UNLABELLED] * shard.metadata.num_rows
            )

    def iter_entries() -> Iterator[Entry]:
        for file in labels:
            with parquet.ParquetFile(root / file, buffer_size=2**20, pre_buffer=False) as shard:
                images = (
                    image for batch in shard.iter_batches(64, columns=["image"]) for image in batch[0].to_pylist()
                )
                for number, (label, image) in enumerate(zip(labels[file], images, strict=True)):
                    read = partial(decode_image, io.BytesIO(image["bytes"]))
                    yield Entry(f"{Path(file).name}[{number}]", label, file in held_out, read)

    labels = {file: labels_of(root / file) for file in train + held_out}
    classes = list(range(max(max(values, default=UNLABELLED) for values in labels.values()) + 1))
    return Index(sum(map(len, labels.values())), classes, iter_entries, bool(held_out))
