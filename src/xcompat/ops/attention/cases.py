"""The calls that the probe and the tuner make, and their sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from xcompat.calls import Call, TensorSpec
from xcompat.ops.cases import cancelling_slack, changed, resized, strides_in_order
from xcompat.ops.family import Usage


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


def cases(op: str, dtype: str, card: str) -> dict[str, Call]:
    clip_mask = TensorSpec((2, 1, 77, 77), dtype, fill="causal")
    return {
        "UNet, head size 64": attention_call(dtype, (2, 2, 128, 64)),
        "CLIP, masked": attention_call(dtype, (2, 2, 77, 64), mask=clip_mask),
        "cross attention, head size 40": attention_call(dtype, (2, 2, 64, 40), keys=77),
        "causal, head size 160": attention_call(dtype, (1, 2, 64, 160), is_causal=True),
        "VAE, head size 512": attention_call(dtype, (1, 1, 64, 512)),
    }


def tile_cases(op: str, dtype: str) -> dict[str, Call]:
    mask = TensorSpec((1, 1, 300, 300), "bool", fill="sparse")
    return {
        "several tiles, head size 128": attention_call(dtype, (1, 2, 300, 128)),
        "several tiles, masked": attention_call(dtype, (1, 2, 300, 128), mask=mask),
    }


def with_operands(call: Call, **fields: object) -> Call:
    for name in ("query", "key", "value"):
        call = changed(call, name, **fields)
    return call


def with_extreme_logits(call: Call, logit: float) -> Call:
    shift = (abs(logit) / call.tensors["query"].shape[-1] ** 0.5) ** 0.5
    call = changed(call, "query", scale=0.1, shift=shift)
    return changed(call, "key", scale=0.1, shift=shift if logit > 0 else -shift)


def slack(call: Call) -> float:
    """With logits far from zero, every backend loses digits; only garbage counts as a fault."""
    return 20.0 if call.tensors["query"].shift else cancelling_slack(call)


def traits(call: Call) -> tuple[str, ...]:
    head = max(call.tensors[name].shape[-1] for name in ("query", "value"))
    kinds = {
        "heads of 129 to 256": 128 < head <= 256,
        "heads over 256": head > 256,
        "masked calls": "attn_mask" in call.tensors,
        "causal calls": call.options.get("is_causal"),
    }
    return tuple(kind for kind, holds in kinds.items() if holds)


def size_class(call: Call) -> str:
    def length(size: int) -> str:
        return next((f"up to {limit}" for limit in (512, 2048, 8192) if size <= limit), "over 8192")

    query, keys = call.tensors["query"].shape, call.tensors["key"].shape[-2]
    kind = "masked" if "attn_mask" in call.tensors else "unmasked"
    return f"{kind}, head {query[-1]}, {length(query[-2])} x {length(keys)}"


def work(call: Call) -> float:
    return math.prod(call.tensors["query"].shape) * call.tensors["key"].shape[-2]


def grown(call: Call, steps: int) -> Call:
    growth = {name: {-2: steps} for name in ("query", "key", "value")}
    if mask := call.tensors.get("attn_mask"):
        growth["attn_mask"] = {-n: steps for n, size in enumerate(mask.shape[:-3:-1], 1) if size > 1}
    return resized(call, growth)


def usual(dtype: str, on_gpu: bool) -> Iterator[Usage]:
    """A text encoder, whose prompts differ in length, SDXL's UNet and VAE, and a video model."""
    text_mask = TensorSpec((2, 1, 77, 77), dtype, fill="causal")
    yield Usage(attention_call(dtype, (2, 12, 77, 64), mask=text_mask), 1200, 100)
    pixels = 128**2 if on_gpu else 64**2  # People who generate on a CPU make 512 px images.
    for heads, length in ((10, pixels // 4), (20, pixels // 16)):
        yield from (Usage(attention_call(dtype, (2, heads, length, 64), keys), 1000) for keys in (None, 77))
    yield Usage(attention_call(dtype, (1, 1, pixels, 512)), 1)
    if on_gpu and dtype != "float32":
        yield Usage(attention_call(dtype, (1, 12, 32760, 128)), 100)
