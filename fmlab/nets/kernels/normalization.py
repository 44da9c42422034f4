"""GroupNorm with the preceding bias, the time embedding and SiLU, as one Triton kernel in each direction.

One program handles one row and a block of whole groups. It reads the block twice: for the statistics, and then in
reverse, while the last tiles are still in L2. Options are run-time flags, so that few variants need compiling.
Sizes arrive divided by 8, which proves to the compiler that 16-byte loads are aligned.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fmlab.nets.kernels.elementwise import restrict_mask, to_channels_last

MAX_BLOCK_WIDTH = 256
MAX_BLOCK_GROUPS = tl.constexpr(16)
SMALL_IMAGE_PIXELS = 64
# By (backward, small image): the minimum block width, the elements of a tile, warps, and pipeline stages.
TILES = {
    (False, False): (32, 4096, 4, 1),
    (False, True): (32, 1024, 1, 1),
    (True, False): (32, 2048, 4, 1),
    (True, True): (32, 512, 1, 1),
}
RUNTIME_ARGUMENTS = ["pixel_count", "channel_octets", "block_octets", "group_size", "time_parts", "has_extra", "silu"]


@triton.jit
def _average_groups(values: tl.tensor, lanes: tl.tensor, group_size: tl.tensor) -> tl.tensor:
    is_member = tl.arange(0, MAX_BLOCK_GROUPS)[:, None] == (lanes // group_size)[None, :]
    group_sums = tl.sum(tl.where(is_member, values[None, :], 0.0), 1)
    return tl.sum(tl.where(is_member, group_sums[:, None], 0.0), 0) / group_size


@triton.jit
def _locate_block(channel_octets: tl.tensor, block_octets: tl.tensor, lanes: tl.tensor) -> tuple[tl.tensor, ...]:
    block_count = channel_octets // block_octets
    row = (tl.program_id(0) // block_count).to(tl.int64)
    channels = tl.program_id(0) % block_count * block_octets * 8 + lanes
    return row, channels, lanes < block_octets * 8


@triton.jit
def _locate_tile(
    tile: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    channels: tl.tensor,
    valid: tl.tensor,
    PIXELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    pixels = tile * PIXELS + tl.arange(0, PIXELS)
    return pixels[:, None] * channel_count + channels[None, :], (pixels < pixel_count)[:, None] & valid[None, :]


@triton.jit
def _load_float32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=RUNTIME_ARGUMENTS)
def _normalize_forward(
    X: tl.tensor, Y: tl.tensor, GAMMA: tl.tensor, BETA: tl.tensor, BIAS: tl.tensor, TIME: tl.tensor,
    STATISTICS: tl.tensor,
    pixel_count: tl.tensor, channel_octets: tl.tensor, block_octets: tl.tensor, group_size: tl.tensor,
    time_parts: tl.tensor, has_extra: tl.tensor, silu: tl.tensor,
    PIXELS: tl.constexpr, LANES: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`has_extra` says that BIAS is present."""
    channel_count = channel_octets * 8
    lanes = tl.arange(0, LANES)
    row, channels, valid = _locate_block(channel_octets, block_octets, lanes)
    X += row * pixel_count * channel_count
    Y += row * pixel_count * channel_count
    TIME += row * time_parts * channel_count
    offset = _load_float32(BIAS + channels, restrict_mask(valid, has_extra != 0))
    offset += _load_float32(TIME + channels, restrict_mask(valid, time_parts == 1))
    scale = 1 + _load_float32(TIME + channels, restrict_mask(valid, time_parts == 2))
    gain = _load_float32(GAMMA + channels, valid) * scale
    shift = _load_float32(BETA + channels, valid) * scale
    shift += _load_float32(TIME + channel_count + channels, restrict_mask(valid, time_parts == 2))

    # Moments about the first pixel: E[x²] - E[x]² would cancel when the mean is large.
    pivot = _load_float32(X + channels, valid)
    total = tl.zeros([PIXELS, LANES], tl.float32)
    square_total = tl.zeros([PIXELS, LANES], tl.float32)
    tile_count = tl.cdiv(pixel_count, PIXELS)
    for tile in tl.range(0, tile_count, num_stages=STAGES):
        index, mask = _locate_tile(tile, pixel_count, channel_count, channels, valid, PIXELS)
        deviation = tl.where(mask, _load_float32(X + index, mask) - pivot[None, :], 0.0)
        total += deviation
        square_total += deviation * deviation
    mean_deviation = tl.sum(total, 0) / pixel_count
    variance = tl.maximum(tl.sum(square_total, 0) / pixel_count - mean_deviation * mean_deviation, 0.0)
    offset -= _average_groups(pivot + mean_deviation + offset, lanes, group_size)
    centered_mean = pivot + offset + mean_deviation
    inverse_std = tl.rsqrt(_average_groups(variance + centered_mean * centered_mean, lanes, group_size) + 1e-5)

    statistics = STATISTICS + row * 5 * channel_count + channels
    tl.store(statistics, offset, valid)
    tl.store(statistics + channel_count, inverse_std, valid)
    tl.store(statistics + 2 * channel_count, gain, valid)
    tl.store(statistics + 3 * channel_count, shift, valid)
    tl.store(statistics + 4 * channel_count, centered_mean * inverse_std, valid)
    slope = inverse_std * gain
    for tile in tl.range(0, tile_count, num_stages=STAGES):
        index, mask = _locate_tile(tile_count - 1 - tile, pixel_count, channel_count, channels, valid, PIXELS)
        z = (_load_float32(X + index, mask) + offset[None, :]) * slope[None, :] + shift[None, :]
        tl.store(Y + index, tl.where(silu != 0, z * tl.sigmoid(z), z), mask)


@triton.jit
def _load_gradient(
    X: tl.tensor,
    DY: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    offset: tl.tensor,
    slope: tl.tensor,
    shift: tl.tensor,
    silu: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The centered input, and the gradient with respect to SiLU's argument."""
    centered = _load_float32(X + index, mask) + offset[None, :]
    z = centered * slope[None, :] + shift[None, :]
    sigmoid = tl.sigmoid(z)
    return centered, _load_float32(DY + index, mask) * tl.where(silu != 0, sigmoid * (1 + z * (1 - sigmoid)), 1.0)


@triton.jit(do_not_specialize=RUNTIME_ARGUMENTS)
def _normalize_backward(
    X: tl.tensor, DY: tl.tensor, DRESIDUAL: tl.tensor, DX: tl.tensor, GAMMA: tl.tensor, BETA: tl.tensor,
    TIME: tl.tensor, STATISTICS: tl.tensor, DPARAMETERS: tl.tensor, DTIME: tl.tensor,
    pixel_count: tl.tensor, channel_octets: tl.tensor, block_octets: tl.tensor, group_size: tl.tensor,
    time_parts: tl.tensor, has_extra: tl.tensor, silu: tl.tensor,
    PIXELS: tl.constexpr, LANES: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`has_extra` says that DRESIDUAL is present."""
    channel_count = channel_octets * 8
    lanes = tl.arange(0, LANES)
    row, channels, valid = _locate_block(channel_octets, block_octets, lanes)
    start = row * pixel_count * channel_count
    statistics = STATISTICS + row * 5 * channel_count + channels
    offset = _load_float32(statistics, valid)
    inverse_std = _load_float32(statistics + channel_count, valid)
    gain = _load_float32(statistics + 2 * channel_count, valid)
    shift = _load_float32(statistics + 3 * channel_count, valid)
    normalized_mean = _load_float32(statistics + 4 * channel_count, valid)
    slope = inverse_std * gain

    total = tl.zeros([PIXELS, LANES], tl.float32)
    product_total = tl.zeros([PIXELS, LANES], tl.float32)
    tile_count = tl.cdiv(pixel_count, PIXELS)
    for tile in tl.range(0, tile_count, num_stages=STAGES):
        index, mask = _locate_tile(tile, pixel_count, channel_count, channels, valid, PIXELS)
        centered, dz = _load_gradient(X + start, DY + start, index, mask, offset, slope, shift, silu)
        total += dz
        product_total += dz * centered
    dshift = tl.sum(total, 0)
    dgain = tl.sum(product_total, 0) * inverse_std
    mean_term = _average_groups(gain * dshift, lanes, group_size) / pixel_count
    variance_term = _average_groups(gain * dgain, lanes, group_size) / pixel_count
    doffset = inverse_std * (gain * dshift - pixel_count * (mean_term + normalized_mean * variance_term))

    time_index = row * time_parts * channel_count + channels
    modulates = restrict_mask(valid, time_parts == 2)
    dscale = dgain * _load_float32(GAMMA + channels, valid) + dshift * _load_float32(BETA + channels, valid)
    tl.store(DTIME + time_index, tl.where(time_parts == 2, dscale, doffset), restrict_mask(valid, time_parts != 0))
    tl.store(DTIME + time_index + channel_count, dshift, modulates)
    scale = 1 + _load_float32(TIME + time_index, modulates)
    dparameters = DPARAMETERS + row * 3 * channel_count + channels
    tl.store(dparameters, dgain * scale, valid)
    tl.store(dparameters + channel_count, dshift * scale, valid)
    tl.store(dparameters + 2 * channel_count, doffset, valid)

    centered_weight = -inverse_std * inverse_std * variance_term
    constant = -inverse_std * mean_term
    for tile in tl.range(0, tile_count, num_stages=STAGES):
        index, mask = _locate_tile(tile_count - 1 - tile, pixel_count, channel_count, channels, valid, PIXELS)
        dresidual = _load_float32(DRESIDUAL + start + index, restrict_mask(mask, has_extra != 0))
        centered, dz = _load_gradient(X + start, DY + start, index, mask, offset, slope, shift, silu)
        dx = dz * slope[None, :] + centered * centered_weight[None, :] + constant[None, :] + dresidual
        tl.store(DX + start + index, dx, mask)


def _list_block_widths(channel_count: int, group_count: int) -> list[int]:
    """The widths that hold whole groups, divide the channels and are multiples of 8, in increasing order."""
    counts = (count for count in range(1, MAX_BLOCK_GROUPS.value + 1) if group_count % count == 0)
    widths = (channel_count // group_count * count for count in counts)
    return [width for width in widths if width % 8 == 0 and width <= MAX_BLOCK_WIDTH]


@cache
def _plan_launch(
    shape: tuple[int, ...], group_count: int, backward: bool
) -> tuple[int, tuple[int, ...], dict[str, int]]:
    """Programs per row, the size arguments, and the compile-time options, for rows of shape (C, H, W)."""
    channel_count, height, width = shape
    min_width, tile_size, warp_count, stage_count = TILES[backward, height * width <= SMALL_IMAGE_PIXELS]
    widths = _list_block_widths(channel_count, group_count)
    block_width = next((candidate for candidate in widths if candidate >= min_width), widths[-1])
    lane_count = max(32, triton.next_power_of_2(block_width))
    sizes = (height * width, channel_count // 8, block_width // 8, channel_count // group_count)
    options = {"PIXELS": tile_size // lane_count, "LANES": lane_count, "STAGES": stage_count, "num_warps": warp_count}
    return channel_count // block_width, sizes, options


class _Normalize(torch.autograd.Function):
    """An absent tensor is replaced by one of the same dtype, which the kernel never accesses."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, bias: Tensor | None, time: Tensor | None, *options: int
    ) -> tuple[Tensor, Tensor]:
        group_count, silu = options
        time_parts = 0 if time is None else time.shape[1] // x.shape[1]
        time = x if time is None else time.contiguous()
        y = torch.empty_like(x)
        statistics = x.new_empty(len(x), 5, x.shape[1], dtype=torch.float32)
        block_count, sizes, launch_options = _plan_launch(x.shape[1:], group_count, False)
        _normalize_forward[(len(x) * block_count,)](
            x, y, gamma, beta, gamma if bias is None else bias, time, statistics,
            *sizes, time_parts, int(bias is not None), int(silu), **launch_options,
        )  # fmt: skip
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, gamma, beta, time, statistics)
        ctx.options = group_count, time_parts, silu
        return y, x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        x, gamma, beta, time, statistics = ctx.saved_tensors
        group_count, time_parts, silu = ctx.options
        dy, dresidual = (None if gradient is None else to_channels_last(gradient) for gradient in gradients)
        dx = torch.empty_like(x)
        dtime = torch.empty_like(time) if time_parts else dx
        dparameters = statistics.new_empty(len(x), 3, x.shape[1])
        block_count, sizes, launch_options = _plan_launch(x.shape[1:], group_count, True)
        _normalize_backward[(len(x) * block_count,)](
            x, dy, dy if dresidual is None else dresidual, dx, gamma, beta, time, statistics, dparameters, dtime,
            *sizes, time_parts, int(dresidual is not None), int(silu), **launch_options,
        )  # fmt: skip
        required = ctx.needs_input_grad[1:4]
        sums = dparameters.sum(0).unbind() if any(required) else (None,) * 3
        dgamma, dbeta, dbias = (
            value if is_required else None for value, is_required in zip(sums, required, strict=True)
        )
        return dx, dgamma, dbeta, dbias, dtime if time_parts else None, None, None


def normalize(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """As `reference.normalize`."""
    return _Normalize.apply(to_channels_last(x), *arguments)


def can_normalize(
    x: Tensor, gamma: Tensor, beta: Tensor, bias: Tensor | None, time: Tensor | None, group_count: int, silu: bool
) -> bool:
    return bool(_list_block_widths(x.shape[1], group_count))
