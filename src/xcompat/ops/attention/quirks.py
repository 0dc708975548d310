"""Valid attention calls that are known to go wrong. guards.py has the remedies."""

from dataclasses import replace

from xcompat.calls import Call, TensorSpec
from xcompat.ops.attention.cases import attention_call, with_extreme_logits, with_operands
from xcompat.ops.cases import changed, repeated, with_gradients
from xcompat.ops.family import GPUS, RUNTIMES, SEEN_ON_H100, SEEN_ON_H200, TORCH_ISSUE, Quirk

FUSED = ("cudnn", "flash", "efficient")
ALIGNMENT = 16
"""Fused kernels load this many bytes at once."""
HALF, _SHAPE = "float16", (2, 8, 128, 64)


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


def _huge_mask() -> list[Call]:
    """33 rows repeat, so that an index that wraps around finds another."""
    call = attention_call(
        HALF, (1, 1, 4096, 64), mask=TensorSpec((1, 1, 33, 4096), HALF, fill="sparse", scale=4)
    )
    call = changed(with_operands(call, strides=None), "query", shape=(1, 1, 33, 64))
    return [repeated(call, 1 << 15, query=2, attn_mask=2)]


QUIRKS = (
    Quirk(
        "attention-empty", "an empty attention call returns nothing or kills the process",
        RUNTIMES, FUSED, SEEN_ON_H100,
        lambda: [attention_call(HALF, (0, 8, 128, 64)), attention_call(HALF, (2, 0, 128, 64))],
    ),
    Quirk(
        "attention-large-head", "attention heads wider than 256 give wrong values",
        ("rocm",), ("flash", "efficient"), f"{TORCH_ISSUE}189849",
        lambda: [attention_call(HALF, (1, 1, 1024, 512))], since="2.12", last_seen="2.14", architectures="gfx11",
    ),
    Quirk(
        "attention-padded-keys", "attention's gradient can be NaN when the number of keys is 64 modulo 128",
        ("cuda",), ("cudnn",), f"{TORCH_ISSUE}196678",
        _padded_keys, since="2.5",
    ),
    Quirk(
        "attention-grid-limit", "attention fails with more than 65,535 samples or heads",
        GPUS, FUSED, f"{TORCH_ISSUE}146704",
        lambda: [
        repeated(attention_call(dtype, shape), 1 << 13, query=axis, key=axis, value=axis)
        for dtype, shape, axis in (("float32", (1, 8, 2, 16), 1), (HALF, (8, 1, 2, 16), 0))
    ],
    ),
    Quirk(
        "attention-mask-limit", "attention is wrong in the last rows of a mask of billions of elements",
        GPUS, ("cudnn", "efficient"), f"{TORCH_ISSUE}162588; {SEEN_ON_H100}",
        _huge_mask, last_seen="2.14", unsafe=True,
    ),
    Quirk(
        "attention-strided-value", "attention is wrong when only the value is not contiguous",
        ("rocm",), ("flash", "efficient"), "https://github.com/ROCm/pytorch/issues/3230",
        lambda: [
        changed(
            changed(attention_call("bfloat16", (1, 16, 62, 128)), "query", strides=None), "key", strides=None
        )
    ], since="2.7", last_seen="2.9",
    ),
    Quirk(
        "attention-broadcast-keys", "masked attention is wrong for keys made with expand",
        ("cuda",), ("efficient",), f"{TORCH_ISSUE}191937",
        _broadcast_keys, last_seen="2.12",
    ),
    Quirk(
        "attention-alignment", "attention is wrong or faults on views that are not aligned in memory",
        GPUS, FUSED, SEEN_ON_H100,
        lambda: [
        with_operands(attention_call(HALF, _SHAPE), strides=(8 * 128 * 68, 128 * 68, 68, 1)),
        with_operands(attention_call(HALF, _SHAPE), strides=None, offset=1),
    ], unsafe=True,
    ),
    Quirk(
        "attention-mask-dtype", "a float32 mask on half-precision attention gives NaN or fails",
        GPUS, ("cudnn", "efficient"), "https://github.com/pytorch/pytorch/pull/191612",
        lambda: [_masked(TensorSpec((128, 128), "float32", fill="causal"))],
    ),
    Quirk(
        "attention-mask-layout", "a broadcast, transposed or misaligned attention mask faults",
        GPUS, ("cudnn", "efficient"), SEEN_ON_H100,
        lambda: [
        _masked(TensorSpec((2, 1, 128, 1), HALF)),
        _masked(TensorSpec((2, 1, 128, 128), HALF, offset=1)),
    ], unsafe=True,
    ),
    Quirk(
        "attention-masked-rows", "rows that a boolean mask hides completely are not zero",
        ("cuda", "zluda"), ("cudnn",), f"{TORCH_ISSUE}177842",
        lambda: [_masked(TensorSpec((2, 1, 128, 128), "bool", fill="masked_rows"))], since="2.5",
    ),
    Quirk(
        "attention-gradient-alignment",
        "attention's backward pass is wrong for a gradient that is not aligned in memory",
        GPUS, FUSED, SEEN_ON_H100,
        _misaligned_gradient, unsafe=True,
    ),
    Quirk(
        "attention-mask-rank", "attention fails for a mask of fewer than two dimensions",
        RUNTIMES, ("cudnn", "flash", "efficient", "math"), f"{SEEN_ON_H200}; CPU, torch 2.13.0",
        lambda: [_masked(TensorSpec((128,), "bool", fill="sparse"))], last_seen="2.13",
    ),
    Quirk(
        "attention-scale", "attention with a zero or negative scale gives NaN",
        RUNTIMES, FUSED, SEEN_ON_H200,
        lambda: [
        with_gradients(attention_call(HALF, (2, 2, 33, 64), scale=scale, is_causal=True))
        for scale in (0.0, -0.125)
    ],
    ),
    Quirk(
        "attention-learned-mask", "attention's backward pass fails when only the mask needs a gradient",
        GPUS, ("efficient",), SEEN_ON_H100,
        lambda: [
        replace(_masked(TensorSpec((2, 8, 128, 128), HALF, needs_grad=True)), op="sdpa_backward")
    ],
    ),
)  # fmt: skip
