"""Batch norm and group norm, and their formulas in simpler ops."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from xcompat.ops import LIBRARY, private
from xcompat.ops.norms import BATCH_NORM, GROUP_NORM
from xcompat.ops.operation import INDEX_LIMIT, Guard, Operation, Values, needs_grad
from xcompat.ops.route import ELSEWHERE, TORCHS_OWN, Formula, widened


def _per_channel(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.view(-1, *[1] * (like.dim() - 2))


def _affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None, like: Tensor) -> Tensor:
    if weight is not None:
        normal = normal * _per_channel(weight, like)
    return (normal if bias is None else normal + _per_channel(bias, like)).to(like.dtype)


def _fits_channels(input: Tensor, *per_channel: Tensor | None) -> bool:
    if input.dim() < 2 or input.numel() == 0 or not input.is_floating_point():
        return False
    given = (each for each in per_channel if each is not None)
    return all(
        each.numel() == input.shape[1] and each.dtype in (input.dtype, torch.float32) for each in given
    )


def _in_format(memory_format: torch.memory_format) -> Callable[[Tensor], Tensor]:
    return lambda output: output.contiguous(memory_format=memory_format)


def _with_strides(strides: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    return lambda output: (
        output
        if output.stride() == strides
        else output.new_empty_strided(output.shape, strides).copy_(output)
    )


def _batch_norm(*args: Any) -> Tensor:
    input, weight, bias, mean, variance, training, momentum, epsilon = args[:8]
    values = widened(input)
    if training:
        running = mean, variance
        variance, mean = torch.var_mean(values, [0, *range(2, input.dim())], correction=0)
        count = input.numel() // input.shape[1]
        for statistic, seen in zip(running, (mean, variance * count / max(count - 1, 1)), strict=True):
            if statistic is not None:
                statistic.detach().copy_(widened(statistic).lerp(seen.detach(), momentum))
    normal = (values - _per_channel(mean, input)) * _per_channel((widened(variance) + epsilon).rsqrt(), input)
    return _affine(normal, weight, bias, input)


def _group_norm(*args: Any) -> Tensor:
    input, groups, weight, bias, epsilon = args[:5]
    grouped = widened(input).reshape(input.shape[0], groups, -1)
    variance, mean = torch.var_mean(grouped, -1, correction=0, keepdim=True)
    normal = private.untracked_view((grouped - mean) * (variance + epsilon).rsqrt(), input.shape)
    return _affine(normal, weight, bias, input)


class BatchNorm(Operation[Values]):
    overloads = BATCH_NORM
    routes = {
        LIBRARY: TORCHS_OWN,
        "native": Formula(lambda *args: torch.native_batch_norm(*args[:8])[0]),
        "decomposed": Formula(_batch_norm),
    }
    fills = {"running_var": "positive"}
    guards = (Guard("batch-norm-limit", lambda args: args[0].numel() > INDEX_LIMIT),)

    def key(self, input: Tensor, weight: Tensor | None, *rest: Any) -> Hashable:
        learns = torch.is_grad_enabled() and needs_grad((input, weight, rest[0]))
        per_channel = [None if each is None else (each.shape, each.dtype) for each in (weight, *rest[:3])]
        return input.shape, input.stride(), input.dtype, input.get_device(), *per_channel, rest[3], learns

    def is_valid(self, args: Values) -> bool:
        has_statistics = args[3] is not None and args[4] is not None
        return super().is_valid(args) and _fits_channels(*args[:5]) and (args[5] or has_statistics)

    def written(self, args: Values) -> list[int]:
        return [3, 4] if args[5] else []

    def taken(self, args: Values) -> str:
        input, weight, bias, mean, variance, training, _, epsilon = args[:8]
        is_affine = weight is not None and bias is not None
        if self.device_type == "cpu" or not is_affine or not private.get_flag("cudnn.enabled"):
            return "native"
        backend = private.batch_norm_backend(input, weight, bias, mean, variance, training, epsilon)
        if backend is not None:
            return "native" if backend == "Native" else self.library
        usable = input.dim() >= 3 and input.dtype != torch.bfloat16 and weight.dtype != torch.float16
        return self.library if usable else "native"

    def layout(self, like: Values, taken: str) -> Callable[[Tensor], Tensor]:
        input = like[0]
        if input.is_cuda and taken == "native":
            return _with_strides(torch.empty_like(input, device="meta").stride())
        is_plain = not input.is_cuda and input.is_contiguous()
        return _in_format(torch.contiguous_format if is_plain else private.suggested_format(input))


class GroupNorm(Operation[Values]):
    overloads = GROUP_NORM
    routes = {"native": TORCHS_OWN, "decomposed": Formula(_group_norm), **ELSEWHERE}

    def is_valid(self, args: Values) -> bool:
        input, groups, weight, bias = args[:4]
        fits = super().is_valid(args) and _fits_channels(input, weight, bias)
        return fits and groups > 0 and input.shape[1] % groups == 0

    def layout(self, like: Values, taken: str) -> Callable[[Tensor], Tensor]:
        return _in_format(torch.contiguous_format if like[0].is_cuda else private.suggested_format(like[0]))


OPERATIONS = (BatchNorm, GroupNorm)
