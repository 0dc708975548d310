"""Small helpers for describing calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xcompat.calls import Call, TensorSpec

_NOT_LEARNED = ("attn_mask", "running_mean", "running_var", "window")


def strides_in_order(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Dense strides with the axes in `order` from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def channels_last(spec: TensorSpec) -> TensorSpec:
    return replace(spec, strides=strides_in_order(spec.shape, [0, *range(2, len(spec.shape)), 1]))


def resized(spec: TensorSpec, growth: dict[int, int]) -> TensorSpec:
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
        name: spec if name in _NOT_LEARNED or spec.dtype == "int64" else replace(spec, needs_grad=True)
        for name, spec in call.tensors.items()
    }
    return replace(call, op=f"{call.op}_backward", tensors=tensors)


def in_new_shape(call: Call, steps: int) -> Call:
    """The same kind of convolution, attention or batch-norm call, `steps` longer, which no library has planned yet."""
    if call.op.startswith("sdpa"):
        growth = {name: {-2: steps} for name in ("query", "key", "value")}
        if mask := call.tensors.get("attn_mask"):
            growth["attn_mask"] = {-n: steps for n, size in enumerate(mask.shape[:-3:-1], 1) if size > 1}
    elif call.op.startswith("batch_norm"):
        growth = {"input": {-1 if len(call.tensors["input"].shape) > 2 else 0: steps}}
    else:
        long, short = {-1: steps * call.options["stride"][-1]}, {-1: steps}
        transposed = call.options["transposed"]
        growth = {"input": short if transposed else long, "grad_output": long if transposed else short}
    tensors = {
        name: resized(spec, growth[name]) if name in growth else spec for name, spec in call.tensors.items()
    }
    return replace(call, tensors=tensors)
