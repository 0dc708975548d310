"""The norms by their definition."""

import math
from typing import Any

from torch import Tensor


def _normalized(
    input: Tensor, shape: list[int], weight: Tensor | None, epsilon: float | None, centre: bool
) -> Tensor:
    width = math.prod(shape)
    rows = input.reshape(-1, width)
    rows = rows - rows.sum(1, keepdim=True) / width if centre else rows
    normal: Tensor = rows / ((rows * rows).sum(1, keepdim=True) / width + (epsilon or 0)) ** 0.5
    return normal.view(input.shape) * (1 if weight is None else weight)


def _layer_norm(args: Any) -> Tensor:
    input, shape, weight, bias, epsilon = args[:5]
    return _normalized(input, shape, weight, epsilon, True) + (0 if bias is None else bias)


REFERENCES = {
    "aten::layer_norm": _layer_norm,
    "aten::rms_norm": lambda args: _normalized(args[0], args[1], args[2], args[3], False),
}
