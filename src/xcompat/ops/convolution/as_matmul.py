"""A convolution as matrix products, which need nothing but BLAS."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from xcompat.ops.convolution.kernels import Conv, window
from xcompat.ops.convolution.phases import transposed_as_forward

_MOST_PRODUCTS = 9
"""Each rounds the running sum once more."""


def column_elements(conv: Conv) -> int:
    """The size of the matrix of all patches."""
    taps = math.prod(conv.weight.shape[2:])
    batch, channels, *sizes = conv.output_shape
    if conv.transposed:
        return batch * channels * taps * math.prod(conv.input.shape[2:])
    return batch * conv.input.shape[1] * taps * math.prod(sizes)


def _row_shifts(conv: Conv) -> int:
    """How many shifted products the convolution becomes; 1 where whole patches are unfolded instead."""
    shifts = math.prod(conv.weight.shape[2:-1])
    suits = (
        not conv.transposed and conv.groups == max([1, *conv.stride[:-1]]) == 1 and shifts <= _MOST_PRODUCTS
    )
    return shifts if suits else 1


def scratch_elements(conv: Conv) -> int:
    return column_elements(conv) // _row_shifts(conv) + conv.input.numel() + math.prod(conv.output_shape)


def _padded(conv: Conv, sizes: Sequence[int]) -> Tensor:
    """All that an output of these spatial sizes reads."""
    steps = zip(sizes, conv.stride, conv.reach, strict=True)
    return window(
        conv.input, [-pad for pad in conv.padding], [(n - 1) * step + reach for n, step, reach in steps]
    )


def _columns(conv: Conv, sizes: Sequence[int]) -> Tensor:
    """(batch, groups, channels and taps, positions)."""
    padded = _padded(conv, sizes)
    strides = padded.stride()[2:]
    patches = padded.as_strided(
        (*padded.shape[:2], *conv.weight.shape[2:], *sizes),
        (
            *padded.stride()[:2],
            *(stride * gap for stride, gap in zip(strides, conv.dilation, strict=True)),
            *(stride * step for stride, step in zip(strides, conv.stride, strict=True)),
        ),
    )
    return patches.reshape(padded.shape[0], conv.groups, -1, math.prod(sizes))


def _as_shifted_products(conv: Conv) -> Tensor:
    """Only the last dimension is unfolded. Along the others, a tap is the same matrix some rows further on."""
    batch, channels, *sizes = conv.output_shape
    padded = _padded(conv, sizes)
    *outer, inner = padded.stride()
    planes = [*padded.shape[2:-1], sizes[-1]]
    rows = padded.as_strided(
        (*padded.shape[:2], conv.weight.shape[-1], *planes),
        (*outer[:2], inner * conv.dilation[-1], *outer[2:], inner * conv.stride[-1]),
    ).reshape(batch, -1, math.prod(planes))
    del padded
    pitches = [math.prod(planes[axis + 1 :]) for axis in range(conv.dims)]
    length = 1 + sum((size - 1) * pitch for size, pitch in zip(sizes, pitches, strict=True))
    filters = conv.weight.flatten(2, -2).permute(2, 0, 1, 3).reshape(-1, 1, channels, rows.shape[1])
    total = rows.new_empty(batch, channels, length)
    for index, taps in enumerate(itertools.product(*map(range, conv.weight.shape[2:-1]))):
        start = sum(tap * gap * pitch for tap, gap, pitch in zip(taps, conv.dilation, pitches, strict=False))
        total.baddbmm_(
            filters[index].expand(batch, -1, -1), rows.narrow(2, start, length), beta=min(index, 1)
        )
    return total.as_strided((batch, channels, *sizes), (*total.stride()[:2], *pitches))


def conv_as_matmul(conv: Conv) -> Tensor:
    if conv.transposed:
        return transposed_as_forward(conv, conv_as_matmul)
    if _row_shifts(conv) > 1:
        output = _as_shifted_products(conv)
    else:
        shape = conv.output_shape
        filters = conv.weight.reshape(conv.groups, shape[1] // conv.groups, -1)
        output = torch.matmul(filters, _columns(conv, shape[2:])).reshape(shape)
    return output if conv.bias is None else output.add_(conv.bias.view(-1, *[1] * conv.dims))


def weight_gradient_as_matmul(conv: Conv, gradient: Tensor) -> Tensor:
    """Of a forward convolution, in at least float32 so that pieces can be added up."""
    wide = torch.promote_types(gradient.dtype, torch.float32)
    columns = _columns(conv._replace(input=conv.input.to(wide)), gradient.shape[2:])
    rows = gradient.to(wide).reshape(gradient.shape[0], conv.groups, -1, columns.shape[-1])
    return torch.einsum("ngop,ngkp->gok", rows, columns).reshape(conv.weight.shape)
