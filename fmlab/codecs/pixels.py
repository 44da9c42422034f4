"""Images with evenly spaced levels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.distributions import Transform

from fmlab import pictures
from fmlab.codecs.affine_map import AffineMap
from fmlab.codecs.base import Codec, as_array
from fmlab.schema import Schema

MAX_IMAGES_SHOWN = 256


def as_images(data: Any) -> np.ndarray:
    """uint8 (N, H, W, C) from whole-numbered images laid out as NHW, NHWC or NCHW."""
    images = as_array(data)
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[3] not in (1, 3) and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3):
        raise ValueError(f"Images must be N x H x W, or have 1 or 3 channels; got shape {images.shape}.")
    if images.dtype != np.uint8 and images.size:
        low, high = images.min(), images.max()
        if not (low >= 0 and high <= 255 and (images == np.round(images)).all()):
            raise ValueError(
                f"Pixels must be whole numbers from 0 to 255, but these run from {low:.3g} to {high:.3g}. "
                "For images in [0, 1], pass (images * 255).round(). For other values, pass modality='array'."
            )
    return images.astype(np.uint8, copy=False)


@dataclass(frozen=True)
class Pixels(Codec):
    """Images with `levels` evenly spaced values from 0 to `white`: x = (level + u) / (levels / 2) - 1.

    With `centred`, the first and last level's centres lie at -1 and 1 instead, as in diffusers.

    Args:
        shape: (C, H, W). The user's images are uint8 of shape (N, H, W, C).
    """

    stored_type = "pixels"
    schema = Schema("shape levels white centred")
    modality = "image"
    noun = "images"
    draws_points = False
    is_discrete = True

    levels: int = 256
    white: int = 255
    centred: bool = False

    @property
    def _step(self) -> float:
        return self.white / (self.levels - 1)

    @property
    def _levels_per_unit(self) -> float:
        return (self.levels - self.centred) / 2

    @property
    def log_jacobian(self) -> float:
        return -math.prod(self.shape) * math.log(self._levels_per_unit)

    @property
    def packed_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return (*self.shape[1:], self.shape[0])

    def pack(self, data: Any) -> np.ndarray:
        images, (channels, height, width) = as_images(data), self.shape
        if images.shape[1:] != (height, width, channels):
            raise ValueError(f"Expected images of shape N x {height} x {width} x {channels}, not {images.shape}.")
        if self.levels < 256:
            values = np.unique(images)
            stray = values[(values > self.white) | (abs(values - np.round(values / self._step) * self._step) >= 1)]
            if len(stray):
                raise ValueError(f"This flow has {self.levels} levels from 0 to {self.white}; {stray[0]} is not one.")
        return images

    def encode(self, packed: Tensor, u: Tensor | float) -> Tensor:
        level = packed.permute(0, 3, 1, 2).float()
        if self._step != 1:
            level = (level / self._step).round()
        return (level + u - self.levels / 2) / self._levels_per_unit

    def quantise(self, x: Tensor) -> Tensor:
        """Packed images from model space, on x's device."""
        level = (x * self._levels_per_unit + self.levels / 2).floor().clamp(0, self.levels - 1)
        return (level * self._step).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()

    def decode(self, x: Tensor) -> np.ndarray:
        return as_array(self.quantise(x))

    def to_model_layout(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(0, 3, 1, 2)

    def to_transform(self) -> Transform:
        """To continuous pixel values, which round to the levels."""
        scale, offset = self._step * self._levels_per_unit, self.white / 2
        return AffineMap(
            lambda x: x.permute(0, 2, 3, 1) * scale + offset,
            lambda images: (images.permute(0, 3, 1, 2) - offset) / scale,
            self.shape,
            self.packed_shape,
            -math.prod(self.shape) * math.log(scale),
        )

    def full_range(self, images: np.ndarray) -> np.ndarray:
        """The same images with white at 255, for display and for feature networks."""
        return images if self.white == 255 else np.round(images * (255 / self.white)).astype(np.uint8)

    def decode_batches(self, batches: Iterable[Tensor], labels: list[Any] | None) -> np.ndarray:
        return np.concatenate([self.decode(batch) for batch in batches])  # as bytes at once, to save memory

    def check_compatible(self, other: Codec, rows: np.ndarray) -> bool:
        if not isinstance(other, Pixels) or (other.shape, other.white) != (self.shape, self.white):
            raise ValueError(f"The data has {other}, but this flow has {self}.")
        self.pack(rows)  # refuses levels that this codec does not have
        return True

    def draw(self, data: Any, columns: int | None = None, width: int = 640) -> Image.Image:
        return pictures.draw_image_grid(self.full_range(data[:MAX_IMAGES_SHOWN]), columns, width)
