"""A convolution's arguments, and a convolution written as another kind of convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Conv(NamedTuple):
    """The arguments of aten::_convolution, with one stride, padding and dilation for each dimension."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int
    benchmark: bool = False
    deterministic: bool = False
    cudnn_enabled: bool = True
    allow_tf32: bool = True

    @property
    def dims(self) -> int:
        return self.weight.dim() - 2

    def per_dimension(self) -> Conv:
        """torch also takes one number for all dimensions."""
        if (
            len(self.stride)
            == len(self.padding)
            == len(self.dilation)
            == len(self.output_padding)
            == self.dims
        ):
            return self
        sizes = {name: getattr(self, name) for name in ("stride", "padding", "dilation", "output_padding")}
        return self._replace(**{name: [*each] * self.dims for name, each in sizes.items() if len(each) == 1})  # type: ignore[arg-type]

    @property
    def op(self) -> str:
        return f"conv{'_transpose' if self.transposed else ''}{self.dims}d"

    @property
    def largest_operand(self) -> int:
        return max(self.input.numel(), math.prod(self.output_shape))

    @property
    def reach(self) -> list[int]:
        """The kernel's extent, holes included."""
        return [(size - 1) * gap + 1 for size, gap in zip(self.weight.shape[2:], self.dilation, strict=True)]

    @property
    def output_shape(self) -> list[int]:
        geometry = zip(
            self.input.shape[2:], self.reach, self.stride, self.padding, self.output_padding, strict=True
        )
        if self.transposed:
            sizes = [
                (size - 1) * step - 2 * pad + reach + extra for size, reach, step, pad, extra in geometry
            ]
            return [self.input.shape[0], self.weight.shape[1] * self.groups, *sizes]
        sizes = [(size + 2 * pad - reach) // step + 1 for size, reach, step, pad, _ in geometry]
        return [self.input.shape[0], self.weight.shape[0], *sizes]


RunConv = Callable[[Conv], Tensor]


def window(tensor: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """A box of the spatial dimensions, with zeros where it leaves the tensor."""
    pads: list[int] = []
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True), start=2):
        length = tensor.shape[axis]
        first, last = min(max(start, 0), length), min(max(start + size, 0), length)
        before = min(max(-start, 0), size)
        tensor = tensor.narrow(axis, first, last - first)
        pads = [before, size - before - (last - first), *pads]
    return F.pad(tensor, pads) if any(pads) else tensor


def fits_transposed(conv: Conv) -> bool:
    # cuDNN compiles a kernel for each grouped shape, which takes half a second.
    return conv.groups == max(conv.stride) == 1 and all(
        pad < reach for pad, reach in zip(conv.padding, conv.reach, strict=True)
    )


def forward_as_transposed(conv: Conv, transposed: RunConv) -> Tensor:
    """For a convolution that `fits_transposed`."""
    weight = conv.weight.transpose(0, 1).flip(list(range(2, 2 + conv.dims))).contiguous()
    padding = [reach - 1 - pad for reach, pad in zip(conv.reach, conv.padding, strict=True)]
    return transposed(conv._replace(weight=weight, padding=padding, transposed=True))


def conv3d_as_conv2d(conv: Conv, conv2d: RunConv) -> Tensor:
    """One 2D convolution for each depth of the kernel, with the frames as the batch."""
    batch, _, frames, *_ = conv.output_shape
    step, gap = conv.stride[0], conv.dilation[0]
    depth = (frames - 1) * step + conv.reach[0]
    clip = window(conv.input, [-conv.padding[0], 0, 0], [depth, *conv.input.shape[3:]]).transpose(1, 2)
    if conv.input.is_contiguous():
        clip = clip.contiguous()
    flat = conv._replace(
        stride=conv.stride[1:], padding=conv.padding[1:], dilation=conv.dilation[1:], output_padding=[0, 0]
    )

    def layer(tap: int) -> Tensor:
        frames_seen = clip[:, tap * gap :: step][:, :frames].flatten(0, 1)
        weight = conv.weight[:, :, tap].contiguous()
        return conv2d(flat._replace(input=frames_seen, weight=weight, bias=None if tap else conv.bias))

    total = layer(0)
    for tap in range(1, conv.weight.shape[2]):
        total += layer(tap)
    return torch.unflatten(total, 0, (batch, frames)).transpose(1, 2)


def as_conv2d(conv: Conv, run: RunConv) -> Tensor:
    """Run a 1D convolution on a kernel that knows only 2D and 3D."""
    if conv.dims > 1:
        return run(conv)
    lifted = conv._replace(
        input=conv.input.contiguous().unsqueeze(2),
        weight=conv.weight.unsqueeze(2),
        stride=[1, *conv.stride],
        padding=[0, *conv.padding],
        dilation=[1, *conv.dilation],
        output_padding=[0, *conv.output_padding],
    )
    return run(lifted).squeeze(2)


def native_on_cpu(conv: Conv) -> Tensor:
    """torch's own CPU kernels, which otherwise only a process-wide flag selects."""
    if conv.dims == 1:
        return as_conv2d(conv, native_on_cpu)
    if conv.groups > 1:
        biases = [None] * conv.groups if conv.bias is None else conv.bias.chunk(conv.groups)
        groups = zip(conv.input.chunk(conv.groups, 1), conv.weight.chunk(conv.groups), biases, strict=True)
        singles = (conv._replace(input=x, weight=weight, bias=bias, groups=1) for x, weight, bias in groups)
        return torch.cat(list(map(native_on_cpu, singles)), 1)
    bias = None if conv.bias is None else conv.bias.contiguous()
    shared = conv.input.contiguous(), conv.weight.contiguous(), conv.weight.shape[2:], bias, *conv[3:5]
    if conv.transposed:
        kernel = getattr(torch.ops.aten, f"slow_conv_transpose{conv.dims}d")
        output: Tensor = kernel(*shared, conv.output_padding, conv.dilation)
    elif max(conv.dilation) > 1:
        output = getattr(torch.ops.aten, f"slow_conv_dilated{conv.dims}d")(*shared, conv.dilation)
    else:
        output = (torch.ops.aten.thnn_conv2d if conv.dims == 2 else torch.ops.aten.slow_conv3d)(*shared)
    return output
