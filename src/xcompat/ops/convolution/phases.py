"""A transposed convolution as forward convolutions, usually one.

The forward convolution computes every phase of the stride as channels of its own, and these are then
interleaved. Inserting zeros into the input would give the same values for stride ** dims times the work.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from xcompat.ops.convolution.kernels import Conv, RunConv, window


class _Run(NamedTuple):
    """Neighbouring phases that fill the output with the same rows, and so can be copied at once."""

    phase: int
    phases: int
    row: int
    rows: int
    target: int
    """Where in the output the first phase of the first row goes."""


class _Axis(NamedTuple):
    taps: int
    dilation: int
    padding: int
    rows: int
    """How many rows of the forward convolution the output reaches into."""
    runs: tuple[_Run, ...]


@functools.lru_cache(maxsize=1024)
def _axis(size: int, step: int, gap: int, pad: int, extra: int, length: int) -> _Axis:
    """For a kernel of `size` and an output of `length`."""
    taps, dilation = size // step, gap
    margin = (taps - 1) * dilation
    skipped = min(margin, max(pad - extra, 0) // step)  # Rows that the padding would cut off whole.
    start = pad - skipped * step

    def rows_of(phase: int) -> tuple[int, int]:
        return -((phase - start) // step), -((phase - start - length) // step)

    runs = []
    for (first, stop), alike in itertools.groupby(range(step), rows_of):
        phases = list(alike)
        if stop > first:
            runs.append(_Run(phases[0], len(phases), first, stop - first, first * step + phases[0] - start))
    return _Axis(taps, dilation, margin - skipped, max(run.row + run.rows for run in runs), tuple(runs))


def _phase_weights(conv: Conv, axes: list[_Axis]) -> Tensor:
    weight, dims = conv.weight, conv.dims
    tap_and_phase = [size for axis, step in zip(axes, conv.stride, strict=True) for size in (axis.taps, step)]
    weight = weight.reshape(conv.groups, -1, weight.shape[1], *tap_and_phase)
    taps = list(range(3, 3 + 2 * dims, 2))
    weight = weight.flip(taps).permute(0, 2, *[axis + 1 for axis in taps], 1, *taps).contiguous()
    return weight.view(-1, *weight.shape[-dims - 1 :])


def _interleave(phases: Tensor, output: Tensor, conv: Conv, axes: list[_Axis]) -> None:
    """`phases` is (batch, channels, a phase of each dimension, a row of each dimension)."""
    dims, read, written = conv.dims, phases.stride(), output.stride()
    read_strides, write_strides = list(read[:2]), list(written[:2])
    for index, step in enumerate(conv.stride):
        read_strides += read[2 + dims + index], read[2 + index]
        write_strides += step * written[2 + index], written[2 + index]
    bias = None if conv.bias is None else conv.bias.view(-1, *[1] * (2 * dims))
    for runs in itertools.product(*(axis.runs for axis in axes)):
        shape, source_start, target_start = list(output.shape[:2]), phases.storage_offset(), 0
        for index, run in enumerate(runs):
            shape += run.rows, run.phases
            source_start += run.row * read[2 + dims + index] + run.phase * read[2 + index]
            target_start += run.target * written[2 + index]
        source = phases.as_strided(shape, read_strides, source_start)
        target = output.as_strided(shape, write_strides, target_start)
        if bias is None:
            target.copy_(source)
        else:
            torch.add(source, bias, out=target)


def _phase_by_phase(conv: Conv, forward: RunConv) -> Tensor:
    """Where the phases differ in their taps. Zeros to even them out would turn one infinity into many NaNs."""
    shape, dims = conv.output_shape, conv.dims
    output = conv.input.new_zeros(shape)
    shared = list(map(math.gcd, conv.stride, conv.dilation))
    periods = [step // each for step, each in zip(conv.stride, shared, strict=True)]
    gaps = [gap // each for gap, each in zip(conv.dilation, shared, strict=True)]
    plain = Conv(conv.input, conv.weight, None, [1] * dims, [0] * dims, gaps, True, [0] * dims, *conv[8:])
    for firsts in itertools.product(*map(range, map(min, periods, conv.weight.shape[2:]))):
        taps = (slice(first, None, period) for first, period in zip(firsts, periods, strict=True))
        phase = transposed_as_forward(
            plain._replace(weight=conv.weight[(slice(None), slice(None), *taps)]), forward
        )
        starts = [
            first * gap - pad for first, gap, pad in zip(firsts, conv.dilation, conv.padding, strict=True)
        ]
        places = (slice(start % step, None, step) for start, step in zip(starts, conv.stride, strict=True))
        target = output[(slice(None), slice(None), *places)]
        skipped = [-(start // step) for start, step in zip(starts, conv.stride, strict=True)]
        target.copy_(window(phase, skipped, target.shape[2:]))
    return output if conv.bias is None else output.add_(conv.bias.view(-1, *[1] * dims))


def transposed_as_forward(conv: Conv, forward: RunConv) -> Tensor:
    """For any stride, padding, output padding, dilation and groups. It records no gradients."""
    shape, dims = conv.output_shape, conv.dims
    steps = zip(conv.weight.shape[2:], conv.stride, conv.dilation, strict=True)
    if any(size % step or min(step, gap) > 1 for size, step, gap in steps):
        return _phase_by_phase(conv, forward)
    geometry = conv.weight.shape[2:], conv.stride, conv.dilation, conv.padding, conv.output_padding, shape[2:]
    axes = list(map(_axis, *geometry))
    padding, dilation = [axis.padding for axis in axes], [axis.dilation for axis in axes]
    weight = _phase_weights(conv, axes)
    phases = forward(
        Conv(conv.input, weight, None, [1] * dims, padding, dilation, False, [0] * dims, *conv[8:])
    )
    if any(axis.rows > rows for axis, rows in zip(axes, phases.shape[2:], strict=True)):
        phases = window(phases, [0] * dims, [axis.rows for axis in axes])  # Output padding past the last tap.
    if phases.stride(1) == 1 and not phases.is_contiguous():
        output = phases.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    else:
        output = phases.new_empty(shape)
    _interleave(phases.unflatten(1, (shape[1], *conv.stride)), output, conv, axes)
    return output
