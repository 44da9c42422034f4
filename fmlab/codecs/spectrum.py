"""The cosine basis, in which the values of natural images and stationary processes are nearly uncorrelated."""

from functools import cache

import numpy as np
import torch
from torch import Tensor


def _get_cosine_basis(n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # A tracer's placeholder must not enter the cache.
    return (_build_cosine_basis.__wrapped__ if torch.compiler.is_exporting() else _build_cosine_basis)(n, dtype, device)


@cache
def _build_cosine_basis(n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        index = torch.arange(n, dtype=torch.float64)
        basis = torch.cos(torch.pi / n * index[:, None] * (index + 0.5))
        return (basis / basis.norm(dim=1, keepdim=True)).to(dtype).to(device)


def to_spectrum(x: Tensor, *, inverse: bool = False) -> Tensor:
    """The orthonormal DCT of (N, C, H, W) images along colour, height and width. Other shapes pass through."""
    if x.ndim != 4:
        return x
    bases = [_get_cosine_basis(n, x.dtype, x.device) for n in x.shape[1:]]
    colour, height, width = (basis.T for basis in bases) if inverse else bases
    return (colour @ (height @ x @ width.T).flatten(2)).reshape(x.shape)


def assign_frequency_bands(shape: tuple[int, ...]) -> Tensor:
    """A band number for each value of a spectrum: half-octave rings, with brightness apart from colour."""
    if len(shape) != 3:
        return torch.zeros(shape, dtype=torch.long)
    channels, height, width = shape
    radius = torch.hypot(torch.arange(height)[:, None].double(), torch.arange(width).double())
    rings = (2 * torch.log2(radius.clamp(min=1)) + 1e-9).long()
    return (2 * rings + torch.arange(channels).clamp(max=1)[:, None, None]).unique(return_inverse=True)[1]


def to_spatial_spectrum(x: Tensor, *, inverse: bool = False) -> Tensor:
    """The orthonormal DCT of x, (N, C, *sizes), along each of `sizes`. Channels stay apart."""
    for _ in x.shape[2:]:
        basis = _get_cosine_basis(x.shape[-1], x.dtype, x.device)
        x = (x @ (basis if inverse else basis.T)).movedim(-1, 2)
    return x


@cache
def _assign_spatial_bands(sizes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Each DCT coefficient's half-octave band, flattened, and each band's mean frequency in cycles per sample."""
    axes = torch.meshgrid([torch.arange(size).double() / (2 * size) for size in sizes], indexing="ij")
    frequencies = torch.stack(axes).norm(dim=0).flatten().clamp(min=1 / (4 * max(sizes)))  # the mean needs a logarithm
    bands = (2 * frequencies.log2() + 1e-9).floor().unique(return_inverse=True)[1]
    return bands, bands.bincount(frequencies) / bands.bincount()


def compute_band_frequencies(sizes: tuple[int, ...]) -> np.ndarray:
    return _assign_spatial_bands(sizes)[1].numpy()


def compute_band_power(x: Tensor) -> Tensor:
    """(N, C, band): the mean squared DCT coefficient of x, (N, C, *sizes) on the CPU, in each band."""
    bands, frequencies = _assign_spatial_bands(x.shape[2:])
    power = to_spatial_spectrum(x).square().flatten(2)
    return power.new_zeros(*x.shape[:2], len(frequencies)).index_add_(2, bands, power) / bands.bincount()


def expand_bands(values: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """From one value per band, (..., band), to one per DCT coefficient, (..., *sizes)."""
    return values[..., _assign_spatial_bands(sizes)[0]].unflatten(-1, sizes)
