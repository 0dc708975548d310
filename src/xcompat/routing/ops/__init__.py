"""One module for each family of intercepted ops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from xcompat.ops import private
from xcompat.ops.attention import backward
from xcompat.ops.attention import operation as attention
from xcompat.ops.convolution import operation as convolution
from xcompat.ops.matmul import operation as plain
from xcompat.ops.norms import operation as norms
from xcompat.ops.operation import Operation
from xcompat.ops.rnn import operation as rnn
from xcompat.ops.sampling import operation as sampling

FAMILIES: tuple[type[Operation[Any]], ...] = (
    convolution.Convolution,
    convolution.ConvolutionBackward,
    attention.AttentionOperation,
    backward.AttentionBackward,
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
