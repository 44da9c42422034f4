"""Images with more than 8 bits a channel, and the linear scale that maps a whole set of them to 8 bits."""

import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageFile

NOMINAL_BIT_DEPTHS = (8, 10, 12, 14, 16)
FULL_RANGE = (0, 2**16 - 1)
# Pillow has no 16-bit colour mode: it unpacks these raw modes to the high byte of each value.
TRUNCATED_RAW_MODE = re.compile(r"(RGB[AX]?|[RGBA]|LA);16[BLN]")

ValueRange = tuple[int, int]
"""The source values that become 0 and 255."""


@dataclass(frozen=True)
class HighDepthImage:
    values: np.ndarray
    """H x W x 1 or H x W x 3 integers."""
    alpha: Image.Image | None = None

    @property
    def size(self) -> tuple[int, int]:
        """(width, height), as in Pillow."""
        return self.values.shape[1], self.values.shape[0]

    def to_8_bits(self, value_range: ValueRange) -> Image.Image:
        low, high = value_range
        levels = (self.values.astype(np.int64) - low) * 256 // (high - low + 1)
        image = Image.fromarray(levels.astype(np.uint8).repeat(3 // levels.shape[2], axis=2))
        if self.alpha is not None:
            image.putalpha(self.alpha)
        return image


def choose_value_range(minimum: int, maximum: int) -> ValueRange:
    """The range of the nominal bit depth if the values span at least half of it, and otherwise their own range."""
    depth = next((bits for bits in NOMINAL_BIT_DEPTHS if maximum < 2**bits), None)
    span = maximum - minimum
    if depth and minimum >= 0 and (depth == 8 or span == 0 or span >= 2 ** (depth - 1)):
        return 0, 2**depth - 1
    return minimum, max(maximum, minimum + 255)


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def count_truncated_channels(image: ImageFile.ImageFile) -> int:
    """The colour channels whose low bytes `image.load()` would drop: 0, 1 or 3."""
    raw_mode = _get_raw_mode(image.tile[0]) if image.tile else ""
    if not TRUNCATED_RAW_MODE.fullmatch(raw_mode):
        return 0
    return 1 if raw_mode.startswith("LA") else 3


def select_low_bytes(image: ImageFile.ImageFile) -> None:
    """Make `image.load()` unpack the low bytes, by declaring the opposite byte order."""
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    for index, tile in enumerate(image.tile):
        raw_mode = _get_raw_mode(tile)
        # Grey with alpha has no little-endian unpacker. ARGB puts its second byte, the low one, in the red channel.
        raw_mode = "ARGB" if raw_mode == "LA;16B" else raw_mode[:-1] + opposite[raw_mode[-1]]
        arguments = (raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
        image.tile[index] = tile._replace(args=arguments)
