"""Convolutions and transposed convolutions in 1 to 3 dimensions, and their gradients."""

from collections.abc import Iterator
from typing import Any

from xcompat.calls import Call
from xcompat.ops.cases import repeated
from xcompat.ops.convolution import cases
from xcompat.ops.convolution.cases import conv_call
from xcompat.ops.family import (
    AS_PRODUCTS,
    GPUS,
    LAST_RESORTS,
    NATIVE,
    ON_LIBRARY,
    ON_TRITON,
    RUNTIMES,
    SEEN_ON_H100,
    SEEN_ON_H200,
    TORCH_ISSUE,
    USUAL_DTYPES,
    Family,
    Op,
    Overloads,
    Quirk,
    RouteSpec,
)

_DESCRIPTORS = (1, 2, 3, 4, 5, 15, 16, 17, "miopenTensor", "miopenConvolution")
_FORWARD, _BACKWARD_FILTER, _BACKWARD_DATA = 10, 11, 12
_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "groups": 1}
_ON_TRITON = ON_TRITON._replace(compiles=cases.tile_cases)


def _company(kind: str, dims: int, suffix: str) -> str:
    """A ban on a 1D op keeps its fast path only beside one on the 2D op, whose kernels it shares."""
    if suffix:
        return f"the gradients of {kind}{dims}d"
    return kind if kind == "conv_transpose" and dims < 3 else ""


def _ops(dims: int) -> Iterator[Op]:
    forward_conv = RouteSpec(
        "forward_conv", "a forward convolution on the fast library", needs=f"conv{dims}d"
    )
    rewrites = [
        *[RouteSpec("conv2d_slices", "a sum of 2D convolutions", needs="conv2d")] * (dims == 3),
        RouteSpec(
            "transposed_conv", "a transposed convolution on the fast library", needs=f"conv_transpose{dims}d"
        ),
    ]
    for kind, words, own, mirrored, instead in (
        ("conv", "convolution", _FORWARD, _BACKWARD_DATA, rewrites),
        ("conv_transpose", "transposed convolution", _BACKWARD_DATA, _FORWARD, [forward_conv]),
    ):
        for suffix, part, descriptor, routes in (
            ("", "", own, [*instead, _ON_TRITON]),
            ("_backward_data", "'s input gradient", mirrored, [forward_conv, _ON_TRITON]),
            ("_backward_weight", "'s weight gradient", _BACKWARD_FILTER, []),
        ):
            yield Op(
                f"{kind}{dims}d{suffix}", kind + suffix, words + part,
                (ON_LIBRARY, *routes, NATIVE, AS_PRODUCTS, *LAST_RESORTS), variant=(2, 1, 3).index(dims),
                descriptors=(*_DESCRIPTORS, descriptor), planning_seconds=0.04, tunable=True,
                up_front=USUAL_DTYPES if (kind, dims, suffix) == ("conv", 2, "") else (),
                company=_company(kind, dims, suffix),
            )  # fmt: skip


def _reproducer(call: Call, route: str) -> str:
    def number(value: Any) -> Any:
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    options = call.options
    if "grad_output" in call.tensors:
        named = "".join(f", {name}={value}" for name, value in options.items())
        return f"torch.ops.aten.convolution_backward(grad_output, input, weight{named})"
    given = [
        f", {name}={number(options[name])}"
        for name, usual in _GEOMETRY.items()
        if number(options[name]) != usual
    ]
    public = f"F.{call.op}(input, weight, bias{''.join(given)})"
    if route != "onednn" or options["transposed"] or call.tensors["input"].shape[0] > 1:
        return public
    # No flag makes torch give oneDNN one small sample.
    forced = "torch.mkldnn_convolution(input, weight, bias, {padding}, {stride}, {dilation}, {groups})"
    return f"{public} if input.dtype == torch.float64 else {forced.format(**options)}"


QUIRKS = (
    Quirk(
        "conv-index-limit", "convolutions of more than 2^31 elements fail",
        GPUS, ("native",), f"{TORCH_ISSUE}155225",
        lambda: [
        repeated(conv_call("conv2d", "float16", (1, 32, 1024, 1024), 32, 3, padding=1, groups=32), 65, input=0)
    ], unsafe=True,
    ),
    Quirk(
        "conv-sample-limit", "a convolution of one sample of more than 2^31 elements faults or gives wrong values",
        GPUS, ("cudnn", "miopen"), f"{TORCH_ISSUE}117736; {SEEN_ON_H100}",
        lambda: [
        repeated(conv_call("conv2d", "float16", (1, 8, 2048, 2048), 8, 3, padding=1), 65, weight=0, bias=0),
        repeated(
            conv_call("conv1d_backward_weight", "bfloat16", (1, 8, 1 << 21), 8, 2),
            131,
            grad_output=1,
            weight=0,
        ),
    ], unsafe=True,
    ),
    Quirk(
        "conv-gradient-rounding", "a half-precision weight gradient over a large batch is lost in rounding",
        RUNTIMES, ("native",), f"{SEEN_ON_H200}; CPU, torch 2.13.0",
        lambda: [
        conv_call("conv_transpose1d_backward_weight", "bfloat16", (16384, 1, 2), 2, 2)
    ], last_seen="2.13",
    ),
)  # fmt: skip
_OPS = tuple(sorted((op for dims in (1, 2, 3) for op in _ops(dims)), key=lambda op: op.kind))
# Every convolution passes through this one, also those in traced TorchScript and compiled code.
CONVOLUTION = Overloads(
    ("aten::_convolution",),
    tuple(op.name for op in _OPS if not op.is_gradient),
    may_refuse=True,
    interception="interception",
)
GRADIENTS = Overloads(
    ("aten::convolution_backward",), tuple(op.name for op in _OPS if op.is_gradient), may_refuse=True
)
FAMILY = Family(
    _OPS,
    (CONVOLUTION, GRADIENTS),
    cases.cases,
    _reproducer,
    QUIRKS,
    entries={"aten::_convolution": "aten::convolution"},
    rank=1,
    large_reference_on_device=True,
    cpu_judges_gpu=True,
    size_class=cases.size_class,
    work=cases.work,
    grown=cases.grown,
    timed_case=cases.timed_case,
    usual=cases.usual,
)
