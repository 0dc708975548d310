"""Small helpers for describing calls."""

from collections.abc import Sequence
from dataclasses import replace

from xcompat.calls import Call, TensorSpec

_LEARNED = ("normal", "between_pixels")
"""The other fills are those of masks, windows and statistics."""


def strides_in_order(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Dense strides with the axes in `order` from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def channels_last(spec: TensorSpec) -> TensorSpec:
    return replace(spec, strides=strides_in_order(spec.shape, [0, *range(2, len(spec.shape)), 1]))


def _resized(spec: TensorSpec, growth: dict[int, int]) -> TensorSpec:
    """With some axes longer, and the axes in the same order in memory."""
    shape = list(spec.shape)
    for axis, extra in growth.items():
        shape[axis] += extra
    old = spec.strides
    order = sorted(range(len(shape)), key=lambda axis: -old[axis]) if old and 0 not in old else None
    return replace(spec, shape=tuple(shape), strides=strides_in_order(shape, order) if order else None)


def changed(call: Call, name: str, **fields: object) -> Call:
    return replace(call, tensors=call.tensors | {name: replace(call.tensors[name], **fields)})  # type: ignore[arg-type]


def with_gradients(call: Call) -> Call:
    tensors = {
        name: replace(spec, needs_grad=True) if spec.fill in _LEARNED else spec
        for name, spec in call.tensors.items()
    }
    return replace(call, op=f"{call.op}_backward", tensors=tensors)


def resized(call: Call, growth: dict[str, dict[int, int]]) -> Call:
    grown = {name: _resized(spec, growth[name]) for name, spec in call.tensors.items() if name in growth}
    return replace(call, tensors=call.tensors | grown)


def repeated(call: Call, repeats: int, **axes: int) -> Call:
    for name, axis in axes.items():
        call = changed(call, name, repeat_axis=axis) if name in call.tensors else call
    return replace(call, repeats=repeats)


def cancelling_slack(call: Call) -> float:
    """A gradient that repeats along an axis makes sums cancel, which leaves mostly their rounding."""
    gradient = call.tensors.get("gradient")
    return 5.0 if gradient and 0 in (gradient.strides or ()) and call.dtype != "float32" else 1.0
