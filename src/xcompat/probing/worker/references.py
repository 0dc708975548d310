"""The right answers, in float64 and, where it is short, from the definition.

On a machine with no GPU, torch's CPU kernels are what is on trial, so they cannot also be the judge.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xcompat.ops.attention.kernels import Attention, without_groups
from xcompat.ops.convolution.kernels import Conv
from xcompat.ops.convolution.operation import Gradients
from xcompat.ops.operation import Operation


def _product(left: Tensor, right: Tensor) -> Tensor:
    import numpy

    return torch.tensor((numpy.array(left.tolist()) @ numpy.array(right.tolist())).tolist(), dtype=left.dtype)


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


def _attention(call: Attention) -> Tensor:
    call = without_groups(call)
    scores = call.query @ call.key.transpose(-1, -2) * call.scaling
    if call.causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    if call.mask is not None:
        scores = (
            scores.masked_fill(~call.mask, -math.inf) if call.mask.dtype == torch.bool else scores + call.mask
        )
    if not scores.numel():
        return scores @ call.value
    weights = (scores - scores.detach().amax(-1, keepdim=True).nan_to_num(0, 0, 0)).exp()
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-30) @ call.value


def _transform(args: Any, inverse: bool, onesided: bool) -> Tensor:
    import numpy

    signal, axes, normalization = numpy.array(args[0].tolist()), args[1], args[2]
    points = math.prod(signal.shape[axis] for axis in axes)
    if inverse:
        spectrum = numpy.fft.ifftn(signal, axes=axes) * points
    else:
        spectrum = (numpy.fft.rfftn if onesided else numpy.fft.fftn)(signal, axes=axes)
    return torch.tensor((spectrum / points ** (normalization / 2)).tolist(), dtype=torch.complex128)


def _short_time_transform(args: Any) -> Tensor:
    signal, points, hop, length, window, normalized, onesided, as_complex = args[:8]
    if window is None or length or normalized or onesided is False or not as_complex or signal.is_complex():
        raise NotImplementedError
    frames = signal.unfold(-1, points, hop or points // 4) * window
    steps = torch.arange(points, dtype=torch.float64, device=signal.device)
    angles = torch.outer(steps, steps[: points // 2 + 1]) * (-2 * math.pi / points)
    return torch.complex(frames @ angles.cos(), frames @ angles.sin()).transpose(-1, -2)


def _top(args: Any) -> tuple[Tensor, ...]:
    scores, count, axis, largest = args[:4]
    return tuple(part.narrow(axis, 0, count) for part in scores.sort(axis, descending=largest))


def _suppression(args: Any) -> Tensor:
    boxes, scores, threshold = args[0].tolist(), args[1].tolist(), args[2]

    def area(left: float, top: float, right: float, bottom: float) -> float:
        return max(right - left, 0) * max(bottom - top, 0)

    def overlaps(one: list[float], other: list[float]) -> bool:
        shared = area(*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:]))
        return bool(shared > threshold * (area(*one) + area(*other) - shared))

    kept: list[int] = []
    for index in sorted(range(len(boxes)), key=lambda each: -scores[each]):
        if not any(overlaps(boxes[index], boxes[earlier]) for earlier in kept):
            kept.append(index)
    return torch.tensor(kept)


_DEFINITIONS: dict[str, Callable[[Any], Any]] = {
    "aten::_convolution": _convolution,
    "aten::convolution_backward": _convolution_gradients,
    "aten::scaled_dot_product_attention": _attention,
    "aten::mm": lambda args: _product(*args),
    "aten::bmm": lambda args: _product(*args),
    "aten::addmm": lambda args: args[0] * args[3] + _product(args[1], args[2]) * args[4],
    "aten::_fft_r2c": lambda args: _transform(args, False, args[3]),
    "aten::_fft_c2c": lambda args: _transform(args, not args[3], False),
    "aten::stft": _short_time_transform,
    "aten::topk": _top,
    "torchvision::nms": _suppression,
}


def right_answer(operation: Operation[Any], args: Any) -> Any:
    """`args` are in float64."""
    if operation.function in ("aten::batch_norm", "aten::group_norm") and args[0].numel():
        return operation.run("decomposed", args, "native")
    if "convolution" in operation.function and args[0].device.type != operation.device_type:
        return operation.enter(args)  # The CPU is not on trial, and is quicker than the definition.
    try:
        return _DEFINITIONS.get(operation.function, operation.enter)(args)
    except NotImplementedError:
        return operation.enter(args)
