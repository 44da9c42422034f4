"""Decoding and resizing single images, and image arrays as data sets."""

from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from fmlab.codecs import Pixels, as_images
from fmlab.datasets.bit_depth import HighDepthImage, count_truncated_channels, select_low_bytes
from fmlab.datasets.dataset import Dataset, Split, compute_fingerprint, draw_held_out_mask, index_labels

Resize = str
"""crop: the central region, by Pillow's bicubic filter. box: the whole image, by a box filter (Chrabaszcz et al.)."""
RESIZE_METHODS = ("crop", "box")

ImageSize = int | tuple[int, int]
"""The side of a square, or (height, width)."""
MIN_SIZE = 4
MAX_SIZE = 1024

# No PostScript: Pillow would hand it to an interpreter.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")


def check_size(size: Any) -> ImageSize:
    """`size` in canonical form: a square is always one integer."""
    sides = list(size) if isinstance(size, tuple | list) else [size, size]
    if len(sides) != 2 or not all(isinstance(side, Real) and float(side).is_integer() for side in sides):
        raise ValueError(f"size must be a whole number of pixels or (height, width), not {size!r}.")
    height, width = map(int, sides)
    if min(height, width) < MIN_SIZE or max(height, width) > MAX_SIZE:
        raise ValueError(f"size must lie between {MIN_SIZE} and {MAX_SIZE} pixels, not {size!r}.")
    return height if height == width else (height, width)


def get_height_width(size: ImageSize) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _load_upright(image: Image.Image) -> None:
    image.load()
    with suppress(Exception):  # a broken EXIF block does not spoil the pixels
        ImageOps.exif_transpose(image, in_place=True)


def decode_image(file: BinaryIO | str, at_least: int | None = None) -> Image.Image | HighDepthImage:
    """An upright image at its own bit depth. A large JPEG may be decoded smaller, but `at_least` pixels a side."""
    with Image.open(file, formats=FORMATS) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        channel_count = count_truncated_channels(image)
        _load_upright(image)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    if image.mode.startswith("I"):
        return HighDepthImage(np.asarray(image)[..., None])
    if not channel_count:
        return image
    with Image.open(file, formats=FORMATS) as low_bytes:
        select_low_bytes(low_bytes)
        _load_upright(low_bytes)
    values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)
    return HighDepthImage(values[..., :channel_count], image.getchannel("A") if image.mode == "RGBA" else None)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Transparency is composited over white."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def resize_image(image: Image.Image, size: ImageSize, resize: Resize) -> np.ndarray:
    height, width = get_height_width(size)
    if resize == "box":
        return np.asarray(image.resize((width, height), Image.Resampling.BOX))
    crop_width = min(image.width, image.height * width / height)
    crop_height = min(image.height, image.width * height / width)
    left = (image.width - crop_width) // 2
    top = (image.height - crop_height) // 2
    region = (left, top, left + crop_width, top + crop_height)
    return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC, region))


def _infer_pixels(images: np.ndarray) -> Pixels:
    """8-bit units, unless the values are a few evenly spaced levels from 0, like the digits' 17."""
    _, height, width, channels = images.shape
    units = Pixels((channels, height, width))
    for part in (images[: max(1, 2**16 // images[0].size)], images):  # a glance settles it for photographs
        values = np.unique(part)
        if len(values) > 128:
            return units
    count, white = len(values), int(values[-1])
    if count < 2 or values[0] > 0:
        return units
    if white < 2 * (count - 1):  # steps of one, some perhaps unused
        return replace(units, levels=white + 1, white=white) if white < 128 else units
    return replace(units, levels=count, white=white) if abs(values - np.linspace(0, white, count)).max() < 1 else units


def build_image_dataset(name: str, images: Any, labels: Any = None, held_out: np.ndarray | None = None) -> Dataset:
    """`held_out` marks the rows of an official test split."""
    images = as_images(images)
    if not images.size:
        raise ValueError(f"There are no images: the array has shape {images.shape}.")
    indices, classes = index_labels(labels, len(images))
    held_out = draw_held_out_mask(len(images)) if held_out is None else held_out
    train, held = (Split(images[mask], indices[mask]) for mask in (~held_out, held_out))
    # Colour images are nearly always photographs; grey ones are often writing, which a mirror would spoil.
    return Dataset(
        name,
        _infer_pixels(images),
        train,
        held,
        compute_fingerprint(images, held_out),
        classes,
        mirror=images.shape[3] == 3,
    )


def resize_dataset(data: Dataset, size: ImageSize, resize: Resize) -> Dataset:
    units = data.units
    if not isinstance(units, Pixels):
        raise ValueError(f"size and the image presets are for images, but {data.name} holds {data.noun}.")
    height, width = get_height_width(size)
    if units.shape[1:] == (height, width):
        return data

    def shrink(split: Split) -> Split:
        rows = np.empty((len(split), height, width, units.shape[0]), np.uint8)
        for row, image in zip(rows, split.rows, strict=True):
            picture = Image.fromarray(units.full_range(image[..., 0] if units.shape[0] == 1 else image))
            row[:] = resize_image(picture, size, resize).reshape(row.shape)
        return replace(split, rows=rows)

    return replace(
        data,
        units=Pixels((units.shape[0], height, width)),
        train=shrink(data.train),
        held_out=shrink(data.held_out),
        fingerprint=compute_fingerprint(np.frombuffer(f"{data.fingerprint} {size} {resize}".encode(), np.uint8)),
        notes=[*data.notes, f"Images of {units.shape[1]} x {units.shape[2]} were resized to {height} x {width}."],
    )
