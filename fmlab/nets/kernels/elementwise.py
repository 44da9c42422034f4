"""Addition, resampling and concatenation of channels-last images, as Triton kernels over (pixel, channel) tiles.

Channel counts arrive divided by 8, which proves to the compiler that 16-byte loads are aligned.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_PIXELS = tl.constexpr(32)
TILE_CHANNELS = tl.constexpr(64)
SUM_TILE_PIXELS = tl.constexpr(128)
MAX_PARTIAL_SUMS = 256


def to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _allocate_like(x: Tensor, *row_shape: int) -> Tensor:
    return torch.empty(len(x), *row_shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def _count_pixels(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def _compute_grid(pixel_count: int, channel_count: int) -> tuple[int]:
    return (-(-pixel_count // TILE_PIXELS.value) * -(-channel_count // TILE_CHANNELS.value),)


@triton.jit
def restrict_mask(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """mask & condition, for a scalar condition, which Triton's interpreter cannot broadcast as a boolean."""
    return mask & (tl.zeros(mask.shape, tl.int32) + tl.where(condition, 1, 0) == 1)


@triton.jit
def _locate_tile(channel_count: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's pixels, as a column, and channels, as a row. Consecutive programs read consecutive memory."""
    block_count = tl.cdiv(channel_count, TILE_CHANNELS)
    pixels = (tl.program_id(0) // block_count).to(tl.int64) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
    channels = tl.program_id(0) % block_count * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    return pixels[:, None], channels[None, :]


@triton.jit(do_not_specialize=["pixel_count", "channel_octets", "has_residual"])
def _add_tiles(
    X: tl.tensor,
    RESIDUAL: tl.tensor,
    BIAS: tl.tensor,
    OUTPUT: tl.tensor,
    pixel_count: tl.tensor,
    channel_octets: tl.tensor,
    has_residual: tl.tensor,
) -> None:
    channel_count = channel_octets * 8
    pixels, channels = _locate_tile(channel_count)
    mask = (pixels < pixel_count) & (channels < channel_count)
    index = pixels * channel_count + channels
    total = tl.load(X + index, mask).to(tl.float32) + tl.load(BIAS + channels, channels < channel_count)
    total += tl.load(RESIDUAL + index, restrict_mask(mask, has_residual != 0), 0.0).to(tl.float32)
    tl.store(OUTPUT + index, total, mask)


@triton.jit(do_not_specialize=["pixel_count", "channel_octets"])
def _sum_pixels(X: tl.tensor, PARTIAL_SUMS: tl.tensor, pixel_count: tl.tensor, channel_octets: tl.tensor) -> None:
    channel_count = channel_octets * 8
    channels = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    valid = channels < channel_count
    total = tl.zeros([SUM_TILE_PIXELS, TILE_CHANNELS], tl.float32)
    for start in tl.range(tl.program_id(1) * SUM_TILE_PIXELS, pixel_count, tl.num_programs(1) * SUM_TILE_PIXELS):
        pixels = (start + tl.arange(0, SUM_TILE_PIXELS)).to(tl.int64)[:, None]
        mask = (pixels < pixel_count) & valid[None, :]
        total += tl.load(X + pixels * channel_count + channels[None, :], mask, 0.0).to(tl.float32)
    tl.store(PARTIAL_SUMS + tl.program_id(1) * channel_count + channels, tl.sum(total, 0), valid)


class _Add(torch.autograd.Function):
    """cuDNN convolutions would add their bias, and reduce its gradient, in slow kernels of their own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, bias: Tensor) -> Tensor:
        x = to_channels_last(x)
        output = torch.empty_like(x)
        sizes = _count_pixels(x), x.shape[1]
        addend = x if residual is None else to_channels_last(residual)
        _add_tiles[_compute_grid(*sizes)](x, addend, bias, output, sizes[0], sizes[1] // 8, int(residual is not None))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, dbias = to_channels_last(gradients[0]), None
        if ctx.needs_input_grad[2]:
            pixel_count, channel_count = _count_pixels(gradient), gradient.shape[1]
            sum_count = min(MAX_PARTIAL_SUMS, -(-pixel_count // (2 * SUM_TILE_PIXELS.value)))
            partial_sums = gradient.new_empty(sum_count, channel_count, dtype=torch.float32)
            grid = (-(-channel_count // TILE_CHANNELS.value), sum_count)
            _sum_pixels[grid](gradient, partial_sums, pixel_count, channel_count // 8, num_warps=8)
            dbias = partial_sums.sum(0)
        return gradient, gradient if ctx.needs_input_grad[1] else None, dbias


@triton.jit(do_not_specialize=["pixel_count", "channel_octets", "width", "up"])
def _resample_tiles(
    SMALL: tl.tensor,
    LARGE: tl.tensor,
    pixel_count: tl.tensor,
    channel_octets: tl.tensor,
    width: tl.tensor,
    up: tl.tensor,
    scale: tl.tensor,
) -> None:
    channel_count = channel_octets * 8
    pixels, channels = _locate_tile(channel_count)
    mask = (pixels < pixel_count) & (channels < channel_count)
    small = SMALL + pixels * channel_count + channels
    upper = LARGE + (pixels // width * 4 * width + pixels % width * 2) * channel_count + channels
    lower = upper + 2 * width * channel_count
    if up != 0:
        x = tl.load(small, mask).to(tl.float32) * scale
        tl.store(upper, x, mask)
        tl.store(upper + channel_count, x, mask)
        tl.store(lower, x, mask)
        tl.store(lower + channel_count, x, mask)
    else:
        x = tl.load(upper, mask).to(tl.float32) + tl.load(upper + channel_count, mask).to(tl.float32)
        x += tl.load(lower, mask).to(tl.float32) + tl.load(lower + channel_count, mask).to(tl.float32)
        tl.store(small, x * scale, mask)


class _Resample(torch.autograd.Function):
    """Nearest-neighbour upsampling, or the sum of 2 x 2 blocks, times `scale`. Each is the other's adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: bool, scale: float) -> Tensor:
        ctx.options = up, scale
        x, channel_count = to_channels_last(x), x.shape[1]
        output = _allocate_like(x, channel_count, *(side * 2 if up else side // 2 for side in x.shape[2:]))
        small, large = (x, output) if up else (output, x)
        pixel_count = _count_pixels(small)
        grid = _compute_grid(pixel_count, channel_count)
        _resample_tiles[grid](small, large, pixel_count, channel_count // 8, small.shape[3], int(up), scale)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        up, scale = ctx.options
        return _Resample.apply(gradients[0], not up, scale), None, None


@triton.jit(do_not_specialize=["pixel_count", "first_octets", "second_octets", "split"])
def _concatenate_tiles(
    FIRST: tl.tensor,
    SECOND: tl.tensor,
    JOINED: tl.tensor,
    pixel_count: tl.tensor,
    first_octets: tl.tensor,
    second_octets: tl.tensor,
    split: tl.tensor,
) -> None:
    first_count = first_octets * 8
    second_count = second_octets * 8
    pixels, channels = _locate_tile(first_count + second_count)
    mask = (pixels < pixel_count) & (channels < first_count + second_count)
    in_first = channels < first_count
    first = FIRST + pixels * first_count + channels
    second = SECOND + pixels * second_count + channels - first_count
    joined = JOINED + pixels * (first_count + second_count) + channels
    if split != 0:
        x = tl.load(joined, mask)
        tl.store(first, x, mask & in_first)
        tl.store(second, x, mask & (channels >= first_count))
    else:
        x = tl.where(in_first, tl.load(first, mask & in_first), tl.load(second, mask & (channels >= first_count)))
        tl.store(joined, x, mask)


def _launch_concatenation(first: Tensor, second: Tensor, joined: Tensor, *, split: bool) -> None:
    pixel_count = _count_pixels(joined)
    grid = _compute_grid(pixel_count, joined.shape[1])
    _concatenate_tiles[grid](first, second, joined, pixel_count, first.shape[1] // 8, second.shape[1] // 8, int(split))


class _Concatenate(torch.autograd.Function):
    """torch.cat's gradients are strided views, on which later kernels are slow. These are dense."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        ctx.channel_counts = first.shape[1], second.shape[1]
        joined = _allocate_like(first, sum(ctx.channel_counts), *first.shape[2:])
        _launch_concatenation(to_channels_last(first), to_channels_last(second), joined, split=False)
        return joined

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        joined = to_channels_last(gradients[0])
        first, second = (_allocate_like(joined, count, *joined.shape[2:]) for count in ctx.channel_counts)
        _launch_concatenation(first, second, joined, split=True)
        return first, second


def add(x: Tensor, residual: Tensor | None, bias: Tensor) -> Tensor:
    """As `reference.add`."""
    return _Add.apply(x, residual, bias)


def can_add(x: Tensor, residual: Tensor | None, bias: Tensor | None) -> bool:
    return x.shape[1] % 8 == 0 and bias is not None and (residual is None or residual.dtype == x.dtype)


def resample(x: Tensor, up: bool) -> Tensor:
    """As `reference.resample`."""
    return _Resample.apply(x, up, 1.0 if up else 0.25)


def can_resample(x: Tensor, up: bool) -> bool:
    return x.shape[1] % 8 == 0 and (up or x.shape[2] % 2 == x.shape[3] % 2 == 0)


def concatenate(first: Tensor, second: Tensor) -> Tensor:
    """As `reference.concatenate`."""
    return _Concatenate.apply(first, second)


def can_concatenate(first: Tensor, second: Tensor) -> bool:
    return first.shape[1] % 8 == second.shape[1] % 8 == 0 and first.dtype == second.dtype
