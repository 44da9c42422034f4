"""The official split of a directory of images, from the names of its files and subdirectories."""

import posixpath
import re
from typing import NamedTuple

PREFIX = r"(?:.*[_-])?"
SUFFIX = r"(?P<suffix>[\d ._-].*)?"
TRAIN = re.compile(rf"{PREFIX}train(?:ing)?{SUFFIX}", re.IGNORECASE)
VALIDATION = re.compile(rf"{PREFIX}val(?:id|idation)?{SUFFIX}", re.IGNORECASE)
TEST = re.compile(rf"{PREFIX}test(?:ing)?{SUFFIX}", re.IGNORECASE)
NUMERIC_SUFFIX = re.compile(r"[_-]?\d+(x\d+)?")  # val2017, valid_32x32
IMAGENET_VALIDATION = re.compile(r"ILSVRC\d+_(val_\d+|img_val)\..+", re.IGNORECASE)
ARCHIVE = re.compile(r".+\.(tar|tgz|tar\.\w+|zip|7z)", re.IGNORECASE)


class FileSplit(NamedTuple):
    train: list[str]
    held_out: list[str]
    """Images or archives."""
    class_depth: int
    """The index of the path component that names a training image's class."""


def find_validation_archives(files: list[str]) -> list[str]:
    """Plain tar files if there are any, since they can be read without extraction."""
    archives = [file for file in files if ARCHIVE.fullmatch(file) and VALIDATION.fullmatch(posixpath.basename(file))]
    return [file for file in archives if file.lower().endswith(".tar")] or archives


def find_validation_images(images: list[str]) -> list[str]:
    """The images whose own name, or any directory's, marks them as validation data."""
    return [image for image in images if any(map(VALIDATION.fullmatch, image.split("/")))]


def _get_component(file: str, depth: int) -> str:
    return file.split("/", depth + 1)[depth]


def _list_directories(files: list[str], depth: int) -> set[str]:
    return {_get_component(file, depth) for file in files if file.count("/") > depth}


def _get_suffixes(pattern: re.Pattern[str], directories: set[str]) -> dict[str, str]:
    return {name: (match["suffix"] or "").lower() for name in directories if (match := pattern.fullmatch(name))}


def _classify_directories(directories: set[str]) -> list[set[str]]:
    """The training, validation and test directories.

    A suffix must be numeric or shared (train_images, val_images), so train_station and test_tube remain classes.
    """
    train, validation, test = (_get_suffixes(pattern, directories) for pattern in (TRAIN, VALIDATION, TEST))
    shared_suffixes = set(train.values()) & {*validation.values(), *test.values()}
    return [
        {name for name, suffix in suffixes.items() if not suffix}
        or {name for name, suffix in suffixes.items() if suffix in shared_suffixes or NUMERIC_SUFFIX.fullmatch(suffix)}
        for suffixes in (train, validation, test)
    ]


def split_images(images: list[str], validation_archives: list[str]) -> FileSplit:
    """Split paths relative to one root. Directories that enclose every file are skipped over."""
    common_directory = posixpath.commonpath({posixpath.dirname(file) for file in images + validation_archives})
    depth = len(common_directory.split("/")) if common_directory else 0
    directories = _list_directories(images, depth)
    train, validation, test = _classify_directories(directories)

    def select(names: set[str]) -> list[str]:
        return [image for image in images if _get_component(image, depth) in names]

    has_only_train_and_test = directories == train | test
    if len(train) > 1 and (validation or (test and has_only_train_and_test)):
        raise ValueError(
            f"There are several training directories: {', '.join(sorted(train))}. "
            "Move one of them and its held-out directory into a directory of their own, and pass that as data."
        )
    # ImageNet's validation archive extracts to loose files, and its training archive to bare class directories.
    imagenet_validation = [
        image
        for image in images
        if IMAGENET_VALIDATION.fullmatch(posixpath.basename(image))
        and VALIDATION.fullmatch(_get_component(image, depth))
    ]
    other_images = sorted(set(images) - set(imagenet_validation))
    if len(train) == 1:
        held_out = select(validation) or imagenet_validation or validation_archives
        # Among other directories, train/ and test/ are classes unless they have subdirectories of the same names.
        shared_classes = _list_directories(select(train), depth + 1) & _list_directories(select(test), depth + 1)
        if held_out or shared_classes or has_only_train_and_test:
            loose_files = {_get_component(image, depth) for image in other_images} - directories
            return FileSplit(select(train | loose_files), held_out or select(test), depth + 1)
    imagenet_archives = [
        file for file in validation_archives if IMAGENET_VALIDATION.fullmatch(posixpath.basename(file))
    ]
    if other_images and (imagenet_validation or imagenet_archives):
        return FileSplit(other_images, imagenet_validation or imagenet_archives, depth)
    if validation_archives:  # with no training directory, an archive's name alone does not make it a split
        return split_images(images, [])
    return FileSplit(images, [], depth + (len(directories) == 1))
