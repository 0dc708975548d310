"""The calls that the probe and the tuner make, and their sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from xcompat.calls import Call, TensorSpec
from xcompat.ops.cases import channels_last, resized
from xcompat.ops.family import Usage, size_by_elements


def conv_call(
    op: str,
    dtype: str,
    shape: tuple[int, ...],
    channels: int,
    kernel: int | tuple[int, ...],
    *,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    output_padding: int = 0,
    groups: int = 1,
    last: bool = False,
) -> Call:
    """`op` may name a gradient. `last` is the channels_last layout."""
    dims, transposed = len(shape) - 2, "transpose" in op
    window = (kernel,) * dims if isinstance(kernel, int) else kernel
    filters = (shape[1], channels // groups) if transposed else (channels, shape[1] // groups)
    fan_in = shape[1] // groups * math.prod(window)
    tensors = {
        "input": TensorSpec(shape, dtype),
        "weight": TensorSpec((*filters, *window), dtype, scale=max(fan_in, 1) ** -0.5),
    }
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": output_padding}
    options: dict[str, Any] = {name: [value] * dims for name, value in geometry.items()}
    options |= {"transposed": transposed, "groups": groups}
    if "backward" in op:
        reaches = zip(shape[2:], ((size - 1) * dilation + 1 for size in window), strict=True)
        sizes = [
            (size - 1) * stride - 2 * padding + reach + output_padding
            if transposed
            else (size + 2 * padding - reach) // stride + 1
            for size, reach in reaches
        ]
        tensors = {"grad_output": TensorSpec((shape[0], channels, *sizes), dtype), **tensors}
        data = op.endswith("data")
        options |= {"bias_sizes": [channels], "output_mask": [data, not data, not data]}
    if last:
        tensors = {name: channels_last(spec) for name, spec in tensors.items()}
    if "backward" in op:
        return Call(op, "aten::convolution_backward", dtype, tensors, options)
    return Call(op, "aten::_convolution", dtype, tensors | {"bias": TensorSpec((channels,), dtype)}, options)


def tile_cases(op: str, dtype: str) -> dict[str, Call]:
    if op != "conv2d":  # All of them run on the same kernels.
        return {}
    return {
        "several tiles": conv_call(op, dtype, (2, 72, 12, 12), 136, 3, padding=1),
        "several tiles, channels_last": conv_call(op, dtype, (2, 72, 12, 12), 136, 3, last=True),
    }


# name: (input shape, output channels, kernel, the rest). On the CPU, torch runs a small batch of one
# without oneDNN; on a GPU, it runs depthwise convolutions without cuDNN.
_VARIANTS: dict[str, dict[str, tuple[tuple[int, ...], int, int, dict[str, Any]]]] = {
    "conv1d": {
        "dilated, as in a vocoder": ((2, 32, 64), 32, 3, {"padding": 3, "dilation": 3}),
        "strided, one sample": ((1, 16, 50), 32, 3, {"stride": 2, "padding": 1}),
        "depthwise": ((2, 16, 40), 16, 7, {"padding": 3, "groups": 16}),
    },
    "conv2d": {
        "3x3": ((2, 32, 16, 16), 32, 3, {"padding": 1}),
        "1x1, one sample": ((1, 32, 8, 8), 16, 1, {}),
        "strided, channels_last": ((2, 32, 15, 15), 32, 3, {"stride": 2, "padding": 1, "last": True}),
        "grouped and dilated": ((2, 32, 12, 12), 32, 3, {"padding": 2, "dilation": 2, "groups": 2}),
        "depthwise": ((2, 8, 12, 12), 8, 3, {"padding": 1, "groups": 8}),
    },
    "conv3d": {
        "3x3x3": ((2, 8, 4, 6, 6), 16, 3, {"padding": 1}),
        "patches, channels_last": ((2, 8, 4, 6, 6), 16, 2, {"stride": 2, "last": True}),
        "depthwise": ((1, 4, 3, 5, 5), 4, 2, {"groups": 4}),
    },
    "conv_transpose1d": {
        "vocoder upsampling": ((2, 32, 20), 16, 16, {"stride": 8, "padding": 4}),
        "dilated, one sample": ((1, 16, 20), 16, 3, {"stride": 2, "dilation": 2, "output_padding": 1}),
    },
    "conv_transpose2d": {
        "4x4 upsampling": ((2, 32, 8, 8), 16, 4, {"stride": 2, "padding": 1}),
        "one sample, channels_last": ((1, 16, 7, 7), 16, 3, {"stride": 2, "output_padding": 1, "last": True}),
        "grouped and dilated": ((2, 16, 8, 8), 16, 3, {"padding": 2, "dilation": 2, "groups": 2}),
    },
    "conv_transpose3d": {
        "2x2x2 upsampling": ((2, 16, 3, 4, 4), 8, 2, {"stride": 2}),
        "overlapping, one sample": ((1, 8, 3, 4, 4), 8, 2, {"padding": 1}),
    },
}
_TIMED = {
    "conv2d": ((1, 128, 128, 128), 128, 3, {"padding": 1}),
    "conv3d": ((1, 32, 6, 64, 64), 32, 3, {"padding": 1}),
    "conv_transpose2d": ((1, 128, 64, 64), 64, 4, {"stride": 2, "padding": 1}),
}


def cases(op: str, dtype: str, card: str) -> dict[str, Call]:
    variants = dict(_VARIANTS[op.partition("_backward")[0]])
    if (op, dtype) == ("conv2d", "float16") and "GTX 16" in card:
        variants["the size that gives black images"] = ((2, 640, 64, 64), 640, 3, {"padding": 1})
    return {name: conv_call(op, dtype, *sizes, **rest) for name, (*sizes, rest) in variants.items()}  # type: ignore[arg-type]


def timed_case(op: str, dtype: str) -> Call | None:
    if op not in _TIMED:
        return None
    shape, channels, kernel, rest = _TIMED[op]
    return conv_call(op, dtype, shape, channels, kernel, **rest)  # type: ignore[arg-type]


def size_class(call: Call) -> str:
    out_channels, in_channels, *kernel = call.tensors["weight"].shape
    stride, dilation = (math.prod(call.options[name]) for name in ("stride", "dilation"))
    return (
        f"{in_channels} x {out_channels} channels, kernel {'x'.join(map(str, kernel))}, "
        f"stride {stride}, dilation {dilation}, groups {call.options['groups']}, {size_by_elements(call)}"
    )


def work(call: Call) -> float:
    input, weight = call.tensors["input"].shape, call.tensors["weight"].shape
    return math.prod(input) * math.prod(weight) / max(input[1], 1)


def grown(call: Call, steps: int) -> Call:
    long, short = {-1: steps * call.options["stride"][-1]}, {-1: steps}
    transposed = call.options["transposed"]
    return resized(
        call, {"input": short if transposed else long, "grad_output": long if transposed else short}
    )


def usual(dtype: str, on_gpu: bool) -> Iterator[Usage]:
    """SDXL's UNet and VAE, a vocoder, an upsampler, and a video model."""
    unit = 32 if on_gpu else 16  # People who generate on a CPU make 512 px images.
    for batch, calls, sizes in (
        (2, 300, ((320, 4), (640, 2), (1280, 1))),
        (1, 6, ((512, 4), (512, 8), (256, 16), (128, 32))),
    ):
        for channels, side in sizes:
            shape = (batch, channels, side * unit, side * unit)
            yield Usage(conv_call("conv2d", dtype, shape, channels, 3, padding=1), calls)
    for channels, length, step in ((512, 800, 8), (256, 6400, 8), (128, 51200, 2)):
        signal = (1, channels, length), channels // 2, 2 * step
        yield Usage(conv_call("conv_transpose1d", dtype, *signal, stride=step, padding=step // 2), 100, 100)
    image = (1, 256, 8 * unit, 8 * unit)
    yield Usage(conv_call("conv_transpose2d", dtype, image, 128, 4, stride=2, padding=1), 1)
    if on_gpu and dtype != "float32":
        yield Usage(conv_call("conv3d", dtype, (1, 96, 6, 480, 832), 96, 3, padding=1), 100)
