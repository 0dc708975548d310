"""A convolution in tiles of its output, each computed whole from the input that it depends on."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from xcompat.ops.convolution.as_matmul import weight_gradient_as_matmul
from xcompat.ops.convolution.kernels import Conv, RunConv, window
from xcompat.ops.operation import spans

Tile = tuple[tuple[int, int], ...]
"""(start, size) along the batch and each spatial dimension."""


def _tiles(shape: Sequence[int], pieces: int) -> Iterator[Tile]:
    """About `pieces` tiles. The batch is cut first, then the longest dimensions, whose tiles overlap least."""
    lengths = [shape[0], *shape[2:]]
    cuts = [[(0, length)] for length in lengths]
    for axis in [0, *sorted(range(1, len(lengths) - 1), key=lambda each: -lengths[each]), len(lengths) - 1]:
        step = -(-lengths[axis] // pieces)
        cuts[axis] = spans(lengths[axis], step - step % 8 if step > 8 and pieces > 1 else step)
        pieces = -(-pieces // len(cuts[axis]))
    return itertools.product(*cuts)


def cut(tensor: Tensor, tile: Tile) -> Tensor:
    starts, sizes = zip(*tile[1:], strict=True)
    return window(tensor.narrow(0, *tile[0]), starts, sizes)


def piece_for(conv: Conv, tile: Tile) -> tuple[Conv, Tile]:
    """The convolution whose output holds `tile`, and where in that output it lies."""
    read, found = [tile[0]], [(0, tile[0][1])]
    padding, extra = list(conv.padding), list(conv.output_padding)
    whole = conv.output_shape[2:]
    for axis, (start, size) in enumerate(tile[1:]):
        step, reach, pad = conv.stride[axis], conv.reach[axis], conv.padding[axis]
        if size == whole[axis]:
            read.append((0, conv.input.shape[axis + 2]))
            found.append((0, size))
            continue
        padding[axis] = extra[axis] = 0
        if conv.transposed:
            first, last = (start + pad - reach + 1) // step, -(-(start + size - 1 + pad) // step)
            read.append((first, last - first + 1))
            found.append((start + pad - first * step, size))
        else:
            read.append((start * step - pad, (size - 1) * step + reach))
            found.append((0, size))
    piece = conv._replace(input=cut(conv.input, tuple(read)), padding=padding, output_padding=extra)
    return piece, tuple(found)


def in_tiles(
    conv: Conv, run: RunConv, pieces: int, memory_format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    if pieces <= 1:
        return run(conv)
    batch, channels, *sizes = conv.output_shape
    is_plain = memory_format == torch.contiguous_format
    output = (
        conv.input.new_empty(batch, channels, *sizes)
        if is_plain
        else conv.input.new_empty(batch, *sizes, channels).movedim(-1, 1)
    )
    for tile in _tiles(output.shape, pieces):
        piece, found = piece_for(conv, tile)
        cut(output, tile).copy_(cut(run(piece), found))
    return output


def weight_gradient_in_tiles(conv: Conv, gradient: Tensor, pieces: int) -> Tensor:
    if conv.transposed:  # Its weight has the gradient of the forward convolution that it mirrors.
        conv, gradient = conv._replace(input=gradient, transposed=False), conv.input
    parts = (
        weight_gradient_as_matmul(piece_for(conv, tile)[0], cut(gradient, tile))
        for tile in _tiles(gradient.shape, max(pieces, 1))
    )
    total = next(parts)
    for part in parts:
        total += part
    return total.to(conv.weight.dtype)
