"""One module for each family of intercepted ops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from xcompat.routing import private
from xcompat.routing.operation import Operation
from xcompat.routing.ops import attention, attention_backward, convolution, norms, plain, rnn, sampling

FAMILIES: tuple[type[Operation[Any]], ...] = (
    convolution.Convolution,
    convolution.ConvolutionBackward,
    attention.AttentionOperation,
    attention_backward.AttentionBackward,
    norms.BatchNorm,
    norms.GroupNorm,
    sampling.GridSample,
    sampling.Interpolate,
    rnn.Recurrent,
    plain.Matmul,
    plain.Linear,
    plain.Fourier,
    plain.ShortTimeFourier,
    plain.TopK,
    plain.Suppression,
)


def operations_of(family: type[Operation[Any]], device_type: str) -> Iterator[Operation[Any]]:
    """The family's overloads that this torch has."""
    return (family(function, device_type) for function in family.functions if private.exists(function))


def operation_for(function: str, device_type: str) -> Operation[Any]:
    family = next(family for family in FAMILIES if function in family.functions)
    return family(function, device_type)
