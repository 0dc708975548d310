"""Any other op of torch's, under its name in the dispatcher. The probe has no cases for these."""

from dataclasses import replace
from typing import Any

from xcompat.calls import Call, TensorSpec
from xcompat.ops.cases import channels_last
from xcompat.ops.family import GPUS, NATIVE, SEEN_ON_H100, TORCH_ISSUE, Family, Op, Overloads, Quirk

_WITHOUT_INT8 = ("gfx8", "gfx900", "gfx906", "gfx10", "sm_5", "sm_6", "sm_70", "sm_72")
_WITHOUT_FP8 = ("gfx8", "gfx90", "gfx10", "gfx11", "sm_5", "sm_6", "sm_7", "sm_80", "sm_86", "sm_87")


def op_named(function: str) -> Op:
    return Op(function, function, function.partition("::")[2].partition(".")[0].lstrip("_"), (NATIVE,))


def overloads_named(*functions: str) -> Overloads:
    return Overloads(functions, functions, needs_original=True)


def _guarded(guard: str, *names: str) -> Overloads:
    return overloads_named(*(f"aten::{name}" for name in names))._replace(guards=(guard,))


def _call(name: str, options: dict[str, Any], **shapes: tuple[int, ...]) -> Call:
    tensors = {key: TensorSpec(shape, "float32") for key, shape in shapes.items()}
    return Call(f"aten::{name}", f"aten::{name}", "float32", tensors, options)


def _padded_pooling() -> list[Call]:
    options = {
        "kernel_size": [3, 3],
        "stride": [1, 1],
        "padding": [1, 1],
        "ceil_mode": False,
        "count_include_pad": True,
    }
    call = _call("avg_pool2d_backward", options, grad_output=(2, 16, 20, 20), self=(2, 16, 20, 20))
    return [replace(call, tensors={name: channels_last(spec) for name, spec in call.tensors.items()})]


def _product(name: str, dtype: str, options: dict[str, Any], **scales: TensorSpec) -> list[Call]:
    tensors = {
        "self": TensorSpec((32, 64), dtype, scale=4),
        "mat2": TensorSpec((64, 32), dtype, (1, 64), scale=4),
    }
    return [Call(f"aten::{name}", f"aten::{name}", dtype, tensors | scales, options)]


_SCALE = TensorSpec((), "float32", fill="positive")
_IN_FLOAT32 = {"out_dtype": {"torch": "float32"}}
QUIRKS = (
    Quirk(
        "pooling-gradient-layout", "the gradient of padded average pooling is wrong in channels_last",
        GPUS, ("native",), f"{TORCH_ISSUE}188344; {SEEN_ON_H100}", _padded_pooling,
    ),
    Quirk(
        "pooling-index-limit", "adaptive pooling and area resizing of a long signal fault or give wrong values",
        GPUS, ("native",), f"{TORCH_ISSUE}176784; {SEEN_ON_H100}",
        lambda: [_call("_adaptive_avg_pool2d", {"output_size": [1, 160_000]}, self=(1, 2, 1, 480_000))],
        unsafe=True,
    ),
    Quirk(
        "padding-grid-limit", "reflection padding fails with more than 65,535 samples or channels",
        GPUS, ("native",), f"{TORCH_ISSUE}167902; {SEEN_ON_H100}",
        lambda: [
            _call("reflection_pad1d_backward", {"padding": [3, 3]}, grad_output=(70_000, 1, 22), self=(70_000, 1, 16))
        ],
    ),
    Quirk(
        "antialias-ratio", "antialiased resizing fails when it shrinks an image very much",
        GPUS, ("native",), f"https://github.com/pytorch/vision/issues/7671; {SEEN_ON_H100}",
        lambda: [
            _call("_upsample_bilinear2d_aa", {"output_size": [10, 10], "align_corners": False}, self=(1, 1, 941, 941))
        ],
    ),
    Quirk(  # Its witness would take 64 GiB, so it has none and never retires by itself.
        "range-index-limit", "arange is wrong past 2^32 elements",
        GPUS, ("native",), SEEN_ON_H100, list, unsafe=True,
    ),
    Quirk(
        "int8-product", "this card has no int8 matrix product",
        GPUS, ("native",), "https://github.com/Comfy-Org/comfy-kitchen/issues/92",
        lambda: _product("_int_mm", "int8", {}), last_seen="2.14", architectures=_WITHOUT_INT8,
    ),
    Quirk(
        "fp8-product", "this card has no fp8 matrix product",
        GPUS, ("native",), "torch's check of the card in aten/src/ATen/native/cuda/Blas.cpp",
        lambda: _product("_scaled_mm", "float8_e4m3fn", _IN_FLOAT32, scale_a=_SCALE, scale_b=_SCALE),
        since="2.5", last_seen="2.14", architectures=_WITHOUT_FP8,
    ),
)  # fmt: skip
POOLING_GRADIENT = _guarded("pooling-gradient-layout", "avg_pool2d_backward")
ADAPTIVE_POOLING = _guarded(
    "pooling-index-limit",
    *(f"{name}_pool2d{suffix}" for name in ("_adaptive_avg", "adaptive_max") for suffix in ("", "_backward")),
)
# The forward kernels of 2D and 3D padding split a large batch by themselves.
PADDING = _guarded(
    "padding-grid-limit", "reflection_pad1d", "reflection_pad1d_backward", "reflection_pad2d_backward"
)
BILINEAR = _guarded("antialias-ratio", "_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward")
BICUBIC = _guarded("antialias-ratio", "_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward")
RANGE = _guarded("range-index-limit", "arange.start_out")
INT8_PRODUCT = _guarded("int8-product", "_int_mm")
FP8_PRODUCT = _guarded("fp8-product", "_scaled_mm")
FAMILY = Family(
    (),
    (POOLING_GRADIENT, ADAPTIVE_POOLING, PADDING, BILINEAR, BICUBIC, RANGE, INT8_PRODUCT, FP8_PRODUCT),
    lambda op, dtype, card: {},
    lambda call, route: "",
    QUIRKS,
)
