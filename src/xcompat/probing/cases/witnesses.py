"""For each quirk, calls that show it. When all of them are right on a stack, its guard retires there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from xcompat.calls import Call, TensorSpec
from xcompat.ops.attention.cases import attention_call
from xcompat.ops.cases import changed, channels_last, with_gradients
from xcompat.ops.convolution.cases import conv_call
from xcompat.probing.cases.neighbours import batch_norm_call, grid_sample_call, interpolate_call, rnn_call
from xcompat.probing.tolerances import tolerance

HALF = "float16"
EXTREME_SLACK = 20.0
"""With logits far from zero, every backend loses digits; only garbage counts as a fault."""
_WIDEST_TOLERANCE = 0.9
"""A result of zeros is off by 1, and must never pass."""
_CANCELLING_SLACK = 5.0
"""A gradient that repeats along an axis makes sums cancel, which leaves mostly their rounding."""
_SHAPE = (2, 8, 128, 64)


def with_operands(call: Call, **fields: object) -> Call:
    for name in ("query", "key", "value"):
        call = changed(call, name, **fields)
    return call


def with_extreme_logits(call: Call, logit: float) -> Call:
    shift = (abs(logit) / call.tensors["query"].shape[-1] ** 0.5) ** 0.5
    call = changed(call, "query", scale=0.1, shift=shift)
    return changed(call, "key", scale=0.1, shift=shift if logit > 0 else -shift)


def slack_for(call: Call) -> float:
    query, gradient = call.tensors.get("query"), call.tensors.get("gradient")
    if query and query.shift:
        return min(EXTREME_SLACK, _WIDEST_TOLERANCE / tolerance(call))
    cancels = call.op.startswith(("sdpa", "batch_norm")) and gradient and 0 in (gradient.strides or ())
    return _CANCELLING_SLACK if cancels and call.dtype != "float32" else 1.0


def repeated(call: Call, repeats: int, **axes: int) -> Call:
    for name, axis in axes.items():
        call = changed(call, name, repeat_axis=axis) if name in call.tensors else call
    return replace(call, repeats=repeats)


def _masked(mask: TensorSpec) -> Call:
    return attention_call(HALF, _SHAPE, mask=mask)


def _misaligned_gradient() -> list[Call]:
    call = with_gradients(with_operands(attention_call(HALF, _SHAPE), strides=None))
    return [replace(call, tensors=call.tensors | {"gradient": TensorSpec(_SHAPE, HALF, offset=1)})]


def _broadcast_keys() -> list[Call]:
    call = attention_call("bfloat16", (1, 1, 513, 32), mask=TensorSpec((513, 513), "bfloat16", fill="sparse"))
    return [with_operands(call, strides=(513 * 32, 0, 32, 1))]


def _padded_keys() -> list[Call]:
    call = attention_call("bfloat16", (1, 1, 704, 64), mask=TensorSpec((704, 704), "bool", fill="causal"))
    return [
        with_gradients(with_extreme_logits(each, -120))
        for each in (call, attention_call("bfloat16", (1, 1, 192, 64)))
    ]


WITNESSES: dict[str, Callable[[], list[Call]]] = {
    "attention-empty": lambda: [attention_call(HALF, (0, 8, 128, 64)), attention_call(HALF, (2, 0, 128, 64))],
    "attention-large-head": lambda: [attention_call(HALF, (1, 1, 1024, 512))],
    "attention-padded-keys": _padded_keys,
    "attention-grid-limit": lambda: [
        repeated(attention_call(dtype, shape), 1 << 13, query=axis, key=axis, value=axis)
        for dtype, shape, axis in (("float32", (1, 8, 2, 16), 1), (HALF, (8, 1, 2, 16), 0))
    ],
    "attention-strided-value": lambda: [
        changed(
            changed(attention_call("bfloat16", (1, 16, 62, 128)), "query", strides=None), "key", strides=None
        )
    ],
    "attention-broadcast-keys": _broadcast_keys,
    "attention-alignment": lambda: [
        with_operands(attention_call(HALF, _SHAPE), strides=(8 * 128 * 68, 128 * 68, 68, 1)),
        with_operands(attention_call(HALF, _SHAPE), strides=None, offset=1),
    ],
    "attention-mask-dtype": lambda: [_masked(TensorSpec((128, 128), "float32", fill="causal"))],
    "attention-mask-layout": lambda: [
        _masked(TensorSpec((2, 1, 128, 1), HALF)),
        _masked(TensorSpec((2, 1, 128, 128), HALF, offset=1)),
    ],
    "attention-masked-rows": lambda: [_masked(TensorSpec((2, 1, 128, 128), "bool", fill="masked_rows"))],
    "attention-gradient-alignment": _misaligned_gradient,
    "attention-learned-mask": lambda: [
        replace(_masked(TensorSpec((2, 8, 128, 128), HALF, needs_grad=True)), op="sdpa_backward")
    ],
    "attention-mask-rank": lambda: [_masked(TensorSpec((128,), "bool", fill="sparse"))],
    "attention-scale": lambda: [
        with_gradients(attention_call(HALF, (2, 2, 33, 64), scale=scale, is_causal=True))
        for scale in (0.0, -0.125)
    ],
    "conv-index-limit": lambda: [
        repeated(conv_call("conv2d", HALF, (1, 32, 1024, 1024), 32, 3, padding=1, groups=32), 65, input=0)
    ],
    "conv-sample-limit": lambda: [
        repeated(conv_call("conv2d", HALF, (1, 8, 2048, 2048), 8, 3, padding=1), 65, weight=0, bias=0),
        repeated(
            conv_call("conv1d_backward_weight", "bfloat16", (1, 8, 1 << 21), 8, 2),
            131,
            grad_output=1,
            weight=0,
        ),
    ],
    "conv-gradient-rounding": lambda: [
        conv_call("conv_transpose1d_backward_weight", "bfloat16", (16384, 1, 2), 2, 2)
    ],
    "rnn-layout": lambda: [changed(rnn_call("gru", HALF, 4, 2), "hx", strides=(64, 32, 2))],
    "grid-sample-limit": lambda: [
        repeated(grid_sample_call(HALF, (8, 2, 3, 3), (2, 2), True), 1 << 13, input=0, grid=0)
    ],
    "rnn-length-limit": lambda: [rnn_call("gru", HALF, 70000, 1)],
    "batch-norm-limit": lambda: [repeated(batch_norm_call(HALF, (1, 32, 1024, 1024), True), 65, input=0)],
    "interpolate-index-limit": lambda: [
        repeated(
            interpolate_call("nearest", channels_last(TensorSpec((1, 32, 256, 256), HALF))), 257, input=0
        )
    ],
}
