"""The ops that are intercepted by default, each for a known fault that only its metadata can foretell."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor

from xcompat.ops.any_op import (
    ADAPTIVE_POOLING,
    BICUBIC,
    BILINEAR,
    FP8_PRODUCT,
    INT8_PRODUCT,
    PADDING,
    POOLING_GRADIENT,
    RANGE,
)
from xcompat.ops.any_op.base import AnyOp
from xcompat.ops.operation import GRID_LIMIT, INDEX_LIMIT, Guard, Values, spans
from xcompat.ops.route import Run, map_tensors

_SHARED_MEMORY, _WARP = 48 << 10, 32
_EXACT_INT8_TERMS = 1024
"""So many products of two int8 add up to no more than float32 holds exactly."""


def _with_contiguous_planes(args: Values, run: Run) -> Any:
    return run(map_tensors(Tensor.contiguous, args)).contiguous(memory_format=torch.channels_last)


class PoolingGradient(AnyOp):
    overloads = POOLING_GRADIENT
    guards = (
        Guard(
            "pooling-gradient-layout",
            lambda args: (
                any(args[4]) and args[1].dim() == 4 and args[1].stride(1) == 1 and not args[1].is_contiguous()
            ),
            _with_contiguous_planes,
        ),
    )


def _pools_a_long_signal(args: Values) -> bool:
    """The kernels multiply an index of the output by the input's length, in 32 bits."""
    other = args[1].shape if isinstance(args[1], Tensor) else args[1]
    return any(
        one * two > INDEX_LIMIT for one, two in zip(args[0].shape[:-3:-1], other[:-3:-1], strict=False)
    )


class AdaptivePooling(AnyOp):
    overloads = ADAPTIVE_POOLING
    guards = (Guard("pooling-index-limit", _pools_a_long_signal, "cpu"),)


def _planes_of(args: Values) -> torch.Size:
    return torch.Size(args[0].shape[: -(len(args[-1]) // 2)])


def _in_launchable_planes(args: Values, run: Run) -> Any:
    planes = _planes_of(args)
    flat = map_tensors(lambda each: each.reshape(1, -1, *each.shape[len(planes) :]), args)
    cuts = (operator.methodcaller("narrow", 1, *span) for span in spans(planes.numel(), GRID_LIMIT))
    parts = [run(map_tensors(cut, flat)) for cut in cuts]
    return torch.cat(parts, 1).view(*planes, *parts[0].shape[2:])


class Padding(AnyOp):
    overloads = PADDING
    guards = (
        Guard("padding-grid-limit", lambda args: max(_planes_of(args)) > GRID_LIMIT, _in_launchable_planes),
    )


def _outgrows_shared_memory(args: Values, reach: int) -> bool:
    """A block keeps the weights of a warp's worth of rows and of columns there."""
    image = args[2] if isinstance(args[2], list) else args[0].shape  # The gradient is told the image's size.
    height, width = (
        1 + 2 * math.ceil(reach * max(size / max(goal, 1), 1))
        for size, goal in zip(image[2:], args[1], strict=True)
    )
    return bool((width * _WARP + height * (_WARP + 1)) * args[0].element_size() > _SHARED_MEMORY)


class BilinearShrinking(AnyOp):
    overloads = BILINEAR
    guards = (Guard("antialias-ratio", lambda args: _outgrows_shared_memory(args, 1), "cpu"),)


class BicubicShrinking(AnyOp):
    overloads = BICUBIC
    guards = (Guard("antialias-ratio", lambda args: _outgrows_shared_memory(args, 2), "cpu"),)


def _is_long_range(args: Values) -> bool:
    start, end, step = args[:3]
    return all(type(each) is int for each in args[:3]) and bool(step and (end - start) // step > INDEX_LIMIT)


def _in_stretches(args: Values, run: Run) -> Any:
    start, end, step, out = args
    numbers = range(start, end, step)
    if out.numel() != len(numbers):
        out.resize_(len(numbers))
    for first, size in spans(len(numbers), INDEX_LIMIT // 2):
        run((numbers[first], numbers[first] + size * step, step, out.view(-1).narrow(0, first, size)))
    return out


class Range(AnyOp):
    overloads = RANGE
    guards = (Guard("range-index-limit", _is_long_range, _in_stretches),)


def _is_product(args: Values) -> bool:
    left, right = args[:2]
    return bool(
        left.dim() == right.dim() == 2
        and left.shape[1] == right.shape[0] > 0
        and left.element_size() == right.element_size() == 1
    )


def _int8_in_float32(args: Values, _: Run) -> Tensor:
    left, right = args
    total: Tensor = left.new_zeros(len(left), right.shape[1], dtype=torch.int32)
    for span in spans(len(right), _EXACT_INT8_TERMS):
        total += (left.narrow(1, *span).float() @ right.narrow(0, *span).float()).int()
    return total


class Int8Product(AnyOp):
    overloads = INT8_PRODUCT
    guards = (
        Guard(
            "int8-product",
            lambda args: _is_product(args) and args[0].dtype == args[1].dtype == torch.int8,
            _int8_in_float32,
        ),
    )


def _has_plain_scales(args: Values) -> bool:
    """One for each operand, or for each row and column. Blocks of scales and fp8 results are left to torch."""
    left, right, left_scale, right_scale, _, _, dtype = args[:7]
    return (
        _is_product(args)
        and left.is_floating_point()
        and dtype in (torch.float32, torch.float16, torch.bfloat16)
        and (left_scale.numel() == 1 or left_scale.shape == (len(left), 1))
        and (right_scale.numel() == 1 or right_scale.shape == (1, right.shape[1]))
    )


def _fp8_in_float32(args: Values, _: Run) -> Tensor:
    left, right, left_scale, right_scale, bias, _, dtype = args[:7]
    product: Tensor = (left.float() @ right.float()).mul_(left_scale).mul_(right_scale)
    return (product if bias is None else product.add_(bias)).to(dtype)


class Fp8Product(AnyOp):
    overloads = FP8_PRODUCT
    guards = (Guard("fp8-product", _has_plain_scales, _fp8_in_float32),)


OPERATIONS = (
    PoolingGradient,
    AdaptivePooling,
    Padding,
    BilinearShrinking,
    BicubicShrinking,
    Range,
    Int8Product,
    Fp8Product,
)
