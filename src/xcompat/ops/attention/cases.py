"""Attention."""

from __future__ import annotations

from typing import Any

from xcompat.calls import Call, TensorSpec
from xcompat.ops.cases import strides_in_order


def attention_call(
    dtype: str,
    shape: tuple[int, ...],
    keys: int | None = None,
    mask: TensorSpec | None = None,
    **options: Any,
) -> Call:
    """`shape` is (batch, heads, length, head size). Heads are views of one projection, as in the apps."""
    key_shape = (*shape[:2], shape[2] if keys is None else keys, shape[3])
    tensors = {
        name: TensorSpec(sizes, dtype, strides_in_order(sizes, [0, 2, 1, 3]))
        for name, sizes in (("query", shape), ("key", key_shape), ("value", key_shape))
    }
    if mask is not None:
        tensors["attn_mask"] = mask
    return Call("sdpa", "aten::scaled_dot_product_attention", dtype, tensors, options)


def cases(dtype: str) -> dict[str, Call]:
    clip_mask = TensorSpec((2, 1, 77, 77), dtype, fill="causal")
    return {
        "UNet, head size 64": attention_call(dtype, (2, 2, 128, 64)),
        "CLIP, masked": attention_call(dtype, (2, 2, 77, 64), mask=clip_mask),
        "cross attention, head size 40": attention_call(dtype, (2, 2, 64, 40), keys=77),
        "causal, head size 160": attention_call(dtype, (1, 2, 64, 160), is_causal=True),
        "VAE, head size 512": attention_call(dtype, (1, 1, 64, 512)),
    }
