"""Convolutions by their definition, one tap after another."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xcompat.ops.convolution.backward import Gradients
from xcompat.ops.convolution.kernels import Conv


def _taps(conv: Conv, sizes: Any) -> Iterator[tuple[Tensor, tuple[Any, ...]]]:
    """Each tap's weights, and the positions of the padded signal that it meets at `sizes` steps."""
    weight = conv.weight.unflatten(0, (conv.groups, -1))
    for tap in itertools.product(*map(range, conv.weight.shape[2:])):
        steps = zip(tap, conv.dilation, conv.stride, sizes, strict=True)
        met = (slice(at * gap, at * gap + (size - 1) * step + 1, step) for at, gap, step, size in steps)
        yield weight[(..., *tap)], (..., *met)


def _convolution(conv: Conv) -> Tensor:
    batch, channels, *sizes = conv.output_shape
    grouped = conv.input.unflatten(1, (conv.groups, -1))
    if conv.transposed:
        padded = [size + 2 * pad for size, pad in zip(sizes, conv.padding, strict=True)]
        total = grouped.new_zeros(batch, conv.groups, channels // conv.groups, *padded)
        for weights, positions in _taps(conv, conv.input.shape[2:]):
            total[positions] += torch.einsum("ngi...,gio->ngo...", grouped, weights)
        total = total[(..., *(slice(pad, pad + size) for size, pad in zip(sizes, conv.padding, strict=True)))]
    else:
        signal = F.pad(grouped, [pad for pad in reversed(conv.padding) for _ in range(2)])
        total = grouped.new_zeros(())
        for weights, positions in _taps(conv, sizes):
            total = total + torch.einsum("ngi...,goi->ngo...", signal[positions], weights)
    output: Tensor = total.flatten(1, 2)
    return output if conv.bias is None else output + conv.bias.view(-1, *[1] * conv.dims)


def _convolution_gradients(args: Gradients) -> list[Tensor | None]:
    bias = args.input.new_zeros(args.gradient.shape[1])
    operands = [each.detach().requires_grad_() for each in (args.input, args.weight, bias)]
    output = _convolution(Conv(operands[0], operands[1], operands[2], *args[4:10]))
    chosen = [each for each, wanted in zip(operands, args.wanted, strict=True) if wanted]
    found = iter(torch.autograd.grad((output * args.gradient).sum(), chosen))
    return [next(found) if wanted else None for wanted in args.wanted]


REFERENCES = {"aten::_convolution": _convolution, "aten::convolution_backward": _convolution_gradients}
