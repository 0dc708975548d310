"""Drawn attention calls."""

from dataclasses import replace
from random import Random
from typing import Any

from xcompat.calls import Call, Fill, TensorSpec
from xcompat.ops import DTYPES
from xcompat.ops.attention.cases import attention_call, with_extreme_logits, with_operands
from xcompat.ops.cases import changed, repeated, strides_in_order, with_gradients
from xcompat.search.edges import PAST_GRID_LIMIT, Draw, some_of, sometimes_odd, with_output_gradient

_LENGTHS = (1, 2, 7, 31, 32, 33, 63, 64, 65, 77, 96, 127, 128, 129, 192, 255, 256, 257, 320, 513, 704)
_HEAD_SIZES = (8, 16, 32, 40, 64, 64, 64, 80, 128, 160, 256, 512)
_EDGES = (
    *("odd head size", "value head size", "causal", "GQA", "scale", "extreme logits", "empty"),
    *("fused projection", "shared keys", "other rank"),
    *("many samples", "many heads", "many queries", "many keys", "some gradients"),
)
_MASK_EDGES = (
    *("float32 mask", "broadcast mask", "short mask"),
    *("masked rows", "large mask values", "learned mask"),
)
_OPERANDS = ("query", "key", "value")
_FARTHEST_SHIFT = 8.0
"""With operands farther from zero, a fused backward pass in half precision gives mostly rounding."""


def _sizes(random: Random, edges: list[str]) -> dict[str, int]:
    queries = random.choice(_LENGTHS)
    sizes = {"samples": random.choice((1, 2, 3)), "heads": random.choice((1, 2, 4)), "queries": queries}
    sizes |= {"keys": random.choice((queries, random.choice(_LENGTHS))), "head": random.choice(_HEAD_SIZES)}
    for name in ("samples", "heads", "queries", "keys"):
        if f"many {name}" in edges:
            sizes = {"samples": 1, "heads": 1, "queries": 3, "keys": 10, "head": 16}
            sizes[name] = random.choice(PAST_GRID_LIMIT)
    if "odd head size" in edges:
        is_large = max(sizes.values()) > 1000
        sizes["head"] = random.choice((1, 3, 4, 12, 20, 36) if is_large else (1, 4, 12, 100, 136, 264))
    if "empty" in edges:
        sizes[random.choice(("samples", "heads", "queries", "keys"))] = 0
    return sizes


def _mask(random: Random, edges: list[str], dtype: str, scores: tuple[int, ...]) -> TensorSpec:
    shape = [
        size if random.random() < 0.6 or axis >= len(scores) - 2 else 1 for axis, size in enumerate(scores)
    ]
    if "broadcast mask" in edges:  # Along the keys, a learned one's gradient would be all zero.
        shape[-2 if "learned mask" in edges else random.choice((-1, -2))] = 1
    if "short mask" in edges:
        shape = shape[-random.choice((1, 2, 3)) :]
    fills: tuple[Fill, ...] = ("masked_rows",) if "masked rows" in edges else ("causal", "sparse")
    numeric = {"float32 mask", "large mask values", "learned mask"} & set(edges)
    kind = "float32" if "float32 mask" in edges else dtype if numeric else random.choice(("bool", dtype))
    shift = random.choice((-200.0, 200.0)) if "large mask values" in edges else 0.0
    return TensorSpec(tuple(shape), kind, fill=random.choice(fills), shift=shift)


def draw(random: Random) -> Draw:
    dtype, masked = random.choice((*DTYPES, *DTYPES[1:])), random.random() < 0.55
    edges = some_of(random, _EDGES + _MASK_EDGES * 2 * masked)
    sizes = _sizes(random, edges)
    group = random.choice((2, 4)) if "GQA" in edges and sizes["heads"] else 1
    shape = (sizes["samples"], sizes["heads"] * group, sizes["queries"], sizes["head"])
    shared = (1 if "shared keys" in edges else sizes["samples"], sizes["heads"], sizes["keys"])
    value_head = random.choice((8, 24, 64, 128)) if "value head size" in edges else sizes["head"]
    shapes: dict[str, tuple[int, ...]] = {"query": shape}
    shapes |= {"key": (*shared, sizes["head"]), "value": (*shared, value_head)}
    if "other rank" in edges:
        drop = random.random() < 0.5
        shapes = {name: each[1:] if drop else (1, *each) for name, each in shapes.items()}
    tensors = {name: TensorSpec(each, dtype) for name, each in shapes.items()}
    if "other rank" not in edges and random.random() < 0.5:
        for name, each in shapes.items():
            tensors[name] = replace(tensors[name], strides=strides_in_order(each, [0, 2, 1, 3]))
    if "fused projection" in edges and "other rank" not in edges:
        for index, (name, (batch, heads, length, head)) in enumerate(shapes.items()):
            strides = strides_in_order((batch, 3 * heads, length, head), [0, 2, 1, 3])
            tensors[name] = replace(tensors[name], strides=strides, offset=index * heads * head)
    if masked:
        tensors["attn_mask"] = _mask(random, edges, dtype, (*shapes["query"][:-1], sizes["keys"]))
    options: dict[str, Any] = {"is_causal": "causal" in edges and not masked, "enable_gqa": group > 1}
    if "scale" in edges:
        options["scale"] = random.choice((0.0, -1.0, 1e-3, 2.0)) / sizes["head"] ** 0.5
    call = Call("sdpa", "aten::scaled_dot_product_attention", dtype, tensors, options)
    if "extreme logits" in edges:
        call = with_extreme_logits(call, random.choice((-120, -120, 120, -1000)))
    learns = random.random() < 0.4 or {"some gradients", "learned mask"} & set(edges)
    if learns and (dtype == "float32" or call.tensors["query"].shift <= _FARTHEST_SHIFT):
        call = with_output_gradient(with_gradients(call), (*shapes["query"][:-1], value_head))
        if "some gradients" in edges:
            for name in random.sample(_OPERANDS, 2 + ("learned mask" in edges)):
                call = changed(call, name, needs_grad=False)
        if "learned mask" in edges:
            call = changed(call, "attn_mask", needs_grad=True)
    if masked:
        edges.append("boolean mask" if tensors["attn_mask"].dtype == "bool" else "additive mask")
    groups = [_OPERANDS, ("query",), ("key",), ("value",), ("key", "value")]
    return sometimes_odd(random, Draw(call, tuple(edges)), groups + [("attn_mask",), ("gradient",)] * 3)


def draw_huge(random: Random) -> Draw:
    """One operand, or the scores, has more than 2^31 elements."""
    dtype, edge = random.choice(DTYPES[1:]), random.choice(("huge batch", "huge queries", "huge mask"))
    if edge == "huge batch":
        call, axes = attention_call(dtype, (64, 8, 256, 128)), dict.fromkeys((*_OPERANDS, "gradient"), 0)
    elif edge == "huge queries":
        call, axes = attention_call(dtype, (1, 8, 16384, 128), keys=64), {"query": 2, "gradient": 2}
    else:
        mask = TensorSpec((1, 1, 512, 32768), random.choice(("bool", dtype)), fill="sparse")
        call = attention_call(dtype, (1, 1, 512, 64), 32768, mask)
        axes = {"query": 2, "gradient": 2, "attn_mask": 2}
    call = with_operands(call, strides=None)
    if random.random() < 0.5:
        call = with_output_gradient(with_gradients(call), call.tensors["query"].shape, 0.1)
    return Draw(repeated(call, 131, **axes), (edge,))
