"""A convolution as a matrix product in Triton, which reads its patches straight from the input."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from xcompat.ops.convolution.kernels import Conv
from xcompat.ops.triton_launch import VECTOR, kernel, launch, tiles_on
from xcompat.ops.triton_tiles import conv_tile

_MOVED_AT_ONCE = 4096


@triton.jit
def _planes(
    Tensor: tl.tensor, positions: tl.tensor, channels: tl.tensor, count: tl.tensor, plane: tl.tensor
) -> tl.tensor:
    """Addresses in a contiguous (batch, count, plane), by position across the batch and by channel."""
    starts = (positions // plane).to(tl.int64) * count * plane + positions % plane
    return Tensor + starts[:, None] + (channels.to(tl.int64) * plane)[None, :]


@kernel
def _move_channels_last(
    Source: tl.tensor, Target: tl.tensor, images: tl.int32, groups: tl.int32, count: tl.int32, plane: tl.int32,
    UNIT: tl.constexpr, POSITIONS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """(images, groups, count, plane) to (images, plane, groups, count), with zeros up to a whole vector."""
    padded, channel_blocks = tl.cdiv(count, UNIT) * UNIT, tl.cdiv(count, CHANNELS)
    channels = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)
    group = tl.program_id(0) // channel_blocks % groups
    positions = tl.program_id(0) // channel_blocks // groups * POSITIONS + tl.arange(0, POSITIONS)
    targets = Target + ((positions.to(tl.int64) * groups + group) * padded)[:, None] + channels[None, :]
    # Both branches do the same, but in the first the compiler can see that whole vectors are aligned.
    if plane % UNIT == 0:
        _move(
            Source, targets, positions, channels, images, groups, group, count, padded, plane // UNIT * UNIT
        )
    else:
        _move(Source, targets, positions, channels, images, groups, group, count, padded, plane)


@triton.jit
def _move(
    Source: tl.tensor, targets: tl.tensor, positions: tl.tensor, channels: tl.tensor, images: tl.tensor,
    groups: tl.tensor, group: tl.tensor, count: tl.tensor, padded: tl.tensor, plane: tl.tensor,
) -> None:  # fmt: skip
    present = (positions < images * plane)[:, None]
    sources = _planes(Source, positions, group * count + channels, groups * count, plane)
    block = tl.load(sources, present & (channels < count)[None, :], 0.0)
    tl.store(targets, block, present & (channels < padded)[None, :])


@triton.jit
def _store(
    Out: tl.tensor, block: tl.tensor, positions: tl.tensor, own: tl.tensor, group: tl.tensor, groups: tl.tensor,
    images: tl.tensor, filters: tl.tensor, plane: tl.tensor, CHANNELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    channels = group * filters + own
    if CHANNELS_LAST:
        targets = Out + (positions.to(tl.int64) * groups * filters)[:, None] + channels[None, :]
    else:
        targets = _planes(Out, positions, channels, groups * filters, plane)
    tl.store(targets, block, (positions < images * plane)[:, None] & (own < filters)[None, :])


@kernel
def _convolve(
    X: tl.tensor, W: tl.tensor, Bias: tl.tensor, Out: tl.tensor, has_bias: tl.int32,
    images: tl.int32, groups: tl.int32, vectors: tl.int32, filters: tl.int32,
    size_z: tl.int32, size_y: tl.int32, size_x: tl.int32, out_z: tl.int32, out_y: tl.int32, out_x: tl.int32,
    step_z: tl.int32, step_y: tl.int32, step_x: tl.int32, pad_z: tl.int32, pad_y: tl.int32, pad_x: tl.int32,
    gap_z: tl.int32, gap_y: tl.int32, gap_x: tl.int32, taps_z: tl.int32, taps_y: tl.int32, taps_x: tl.int32,
    UNIT: tl.constexpr, CHANNELS_LAST: tl.constexpr, PRECISION: tl.constexpr,
    POSITIONS: tl.constexpr, FILTERS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """X and W have their channels last, `vectors` whole vectors of them for each group."""
    taps = taps_z * taps_y * taps_x
    count, plane, filter_blocks = vectors * UNIT, out_z * out_y * out_x, tl.cdiv(filters, FILTERS)
    own = tl.program_id(0) % filter_blocks * FILTERS + tl.arange(0, FILTERS)
    group = tl.program_id(0) // filter_blocks % groups
    positions = tl.program_id(0) // filter_blocks // groups * POSITIONS + tl.arange(0, POSITIONS)
    read = tl.minimum(positions, images * plane - 1)
    x = read % out_x * step_x - pad_x
    y = read // out_x % out_y * step_y - pad_y
    z = read // out_x // out_y % out_z * step_z - pad_z
    corners = (((read // plane).to(tl.int64) * size_z + z) * size_y + y) * size_x + x
    patches = X + (corners * groups + group) * count
    read_filters = group * filters + tl.minimum(own, filters - 1)
    weights = W + read_filters.to(tl.int64) * taps * count

    total = tl.zeros([POSITIONS, FILTERS], tl.float32)
    tap_z, tap_y, tap_x, step = 0, 0, 0, 0
    for _ in range(tl.cdiv(count, DEPTH) * taps):  # Triton overlaps the loads of the innermost loop alone.
        tap, channels = (tap_z * taps_y + tap_y) * taps_x + tap_x, step * DEPTH + tl.arange(0, DEPTH)
        dz, dy, dx = tap_z * gap_z, tap_y * gap_y, tap_x * gap_x
        inside = _within(z + dz, size_z) & _within(y + dy, size_y) & _within(x + dx, size_x)
        shift = tl.cast((dz * size_y + dy) * size_x + dx, tl.int64) * (groups * count)
        present = channels < count
        patch = tl.load(
            patches[:, None] + (shift + channels)[None, :], inside[:, None] & present[None, :], 0.0
        )
        weight = tl.load(weights[None, :] + (tap * count + channels)[:, None], present[:, None], 0.0)
        total = tl.dot(patch, weight, total, input_precision=PRECISION)
        tap_x, carry = _counted(tap_x + 1, taps_x)
        tap_y, carry = _counted(tap_y + carry, taps_y)
        tap_z, carry = _counted(tap_z + carry, taps_z)
        step += carry

    total += tl.load(Bias + read_filters, has_bias != 0, 0.0).to(tl.float32)[None, :]
    block = total.to(Out.dtype.element_ty)
    # As in _move_channels_last, the branches differ only in what the compiler can see.
    if CHANNELS_LAST:
        if filters % UNIT == 0:
            _store(Out, block, positions, own, group, groups, images, filters // UNIT * UNIT, plane, True)
        else:
            _store(Out, block, positions, own, group, groups, images, filters, plane, True)
    elif plane % UNIT == 0:
        _store(Out, block, positions, own, group, groups, images, filters, plane // UNIT * UNIT, False)
    else:
        _store(Out, block, positions, own, group, groups, images, filters, plane, False)


@triton.jit
def _counted(digit: tl.tensor, base: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(digit == base, 0, digit), (digit == base).to(tl.int32)


@triton.jit
def _within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index.to(tl.uint32) < size.to(tl.uint32)


def _channels_last(tensor: Tensor, groups: int, unit: int) -> Tensor:
    images, channels, *sizes = tensor.shape
    count, plane = channels // groups, math.prod(sizes)
    is_aligned = not tensor.data_ptr() % VECTOR
    if is_aligned and not count % unit and tensor.stride(1) == 1 and tensor.movedim(1, -1).is_contiguous():
        return tensor
    if not (is_aligned and tensor.is_contiguous()):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    moved = tensor.new_empty(images * plane * groups * (count + -count % unit))
    width = 64 if count > 16 else 16
    blocks = -(-images * plane // (_MOVED_AT_ONCE // width)) * groups * -(-count // width)
    launch(
        _move_channels_last, blocks, (tensor, moved), images, groups, count, plane,
        unit, _MOVED_AT_ONCE // width, width, warps=4, stages=1,
    )  # fmt: skip
    return moved


def convolve(conv: Conv, channels_last: bool = False) -> Tensor:
    """For a forward convolution with under 2 ** 31 positions and no empty operand. It records no gradients."""
    (images, channels, *sizes), like, groups = conv.output_shape, conv.input, conv.groups
    unit, count, filters = VECTOR // like.element_size(), conv.weight.shape[1], channels // groups
    if channels_last:
        output = like.new_empty(images, *sizes, channels).movedim(-1, 1)
    else:
        output = like.new_empty(images, channels, *sizes)
    tiles, ones = tiles_on(like.device), [1] * (3 - conv.dims)
    bias = output if conv.bias is None else conv.bias.contiguous()
    bias = bias.clone() if bias.data_ptr() % VECTOR else bias
    tile = conv_tile(tiles, like.element_size(), count, filters)
    launch(
        _convolve, -(-images * math.prod(sizes) // tile.positions) * groups * -(-filters // tile.filters),
        (_channels_last(like, groups, unit), _channels_last(conv.weight, 1, unit), bias, output),
        int(conv.bias is not None),
        images, groups, -(-count // unit), filters, *ones, *like.shape[2:], *ones, *sizes,
        *ones, *conv.stride, *[0] * len(ones), *conv.padding, *ones, *conv.dilation,
        *ones, *conv.weight.shape[2:], unit, channels_last, tiles.precision, *tile[:3],
        warps=tile.warps, stages=tile.stages,
    )  # fmt: skip
    return output
