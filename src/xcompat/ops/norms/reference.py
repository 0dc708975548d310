"""The norms by their definition, sharing nothing with the `decomposed` routes."""

from typing import Any

from torch import Tensor


def _standardized(values: Tensor, axes: list[int], epsilon: float) -> Tensor:
    centred = values - values.mean(axes, keepdim=True)
    standardized: Tensor = centred / ((centred * centred).mean(axes, keepdim=True) + epsilon) ** 0.5
    return standardized


def _affine(channels_last: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return (channels_last * (1 if weight is None else weight) + (0 if bias is None else bias)).movedim(-1, 1)


def _batch_norm(args: Any) -> Tensor:
    input, weight, bias, mean, variance, training, _, epsilon = args[:8]
    values = input.movedim(1, -1)
    if training:
        return _affine(_standardized(values, list(range(input.dim() - 1)), epsilon), weight, bias)
    return _affine((values - mean) / (variance + epsilon) ** 0.5, weight, bias)


def _group_norm(args: Any) -> Tensor:
    input, groups, weight, bias, epsilon = args[:5]
    normal = _standardized(input.unflatten(1, (groups, -1)), list(range(2, input.dim() + 1)), epsilon)
    return _affine(normal.flatten(1, 2).movedim(1, -1), weight, bias)


REFERENCES = {"aten::batch_norm": _batch_norm, "aten::group_norm": _group_norm}
