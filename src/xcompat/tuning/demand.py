"""The calls to tune for: those of the usual apps, or those that one command made."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from xcompat.calls import Call, TensorSpec
from xcompat.ops.attention.cases import attention_call
from xcompat.ops.convolution.cases import conv_call

TUNABLE = ("conv", "sdpa", "batch_norm")
_FIXED_SHAPES = 8
"""A model has a few shapes in each class, planned once. Only shapes beyond these are a running cost."""
_LAUNCH = 5e9
"""The multiplications that a fast GPU does while the host starts one call."""


@dataclass(frozen=True)
class Demand:
    """One size class."""

    call: Call
    calls: int
    shapes: int = 1

    @property
    def novelty(self) -> float:
        """The share of calls that come in a shape not seen before."""
        return max(self.shapes - _FIXED_SHAPES, 0) / self.calls


def _work(call: Call) -> float:
    sizes = {name: math.prod(spec.shape) for name, spec in call.tensors.items()}
    if call.op.startswith("sdpa"):
        return sizes["query"] * call.tensors["key"].shape[-2]
    return sizes["input"] * sizes.get("weight", 1) / max(call.tensors["input"].shape[1], 1)


def grouped(counted: Iterable[tuple[Call, int]]) -> list[Demand]:
    """By size class, each represented by its call of median work; those with most at stake first."""
    classes: dict[tuple[str, ...], dict[str, tuple[Call, int]]] = defaultdict(dict)
    for call, count in counted:
        shapes = classes[call.device, call.op, call.dtype, call.size_class()]
        shapes[call.signature()] = call, count + shapes.get(call.signature(), (call, 0))[1]
    demands = []
    for shapes in classes.values():
        calls = sorted((call for call, _ in shapes.values()), key=_work)
        demands.append(
            Demand(calls[len(calls) // 2], sum(count for _, count in shapes.values()), len(shapes))
        )
    return sorted(demands, key=lambda each: (-each.novelty, -each.calls * (_work(each.call) + _LAUNCH)))


def _usual(dtype: str, on_gpu: bool) -> Iterator[Demand]:
    text_mask = TensorSpec((2, 1, 77, 77), dtype, fill="causal")
    yield Demand(
        attention_call(dtype, (2, 12, 77, 64), mask=text_mask), 1200, 100
    )  # Prompts differ in length.
    shrink = 1 if on_gpu else 2  # People who generate on a CPU make 512 px images.
    for channels, side in ((320, 128 // shrink), (640, 64 // shrink), (1280, 32 // shrink)):
        yield Demand(conv_call("conv2d", dtype, (2, channels, side, side), channels, 3, padding=1), 300)
        if channels > 320:
            for keys in (None, 77):
                yield Demand(attention_call(dtype, (2, channels // 64, side * side, 64), keys), 1000)
    for channels, side in ((512, 128), (512, 256), (256, 512), (128, 1024)):
        shape = (1, channels, side // shrink, side // shrink)
        yield Demand(conv_call("conv2d", dtype, shape, channels, 3, padding=1), 6)
    yield Demand(attention_call(dtype, (1, 1, (128 // shrink) ** 2, 512)), 1)
    for channels, length, stride in ((512, 800, 8), (256, 6400, 8), (128, 51200, 2)):
        yield Demand(
            conv_call(
                "conv_transpose1d",
                dtype,
                (1, channels, length),
                channels // 2,
                2 * stride,
                stride=stride,
                padding=stride // 2,
            ),
            100,
            100,
        )
    yield Demand(
        conv_call(
            "conv_transpose2d", dtype, (1, 256, 256 // shrink, 256 // shrink), 128, 4, stride=2, padding=1
        ),
        1,
    )
    if on_gpu and dtype != "float32":
        yield Demand(conv_call("conv3d", dtype, (1, 96, 6, 480, 832), 96, 3, padding=1), 100)
        yield Demand(attention_call(dtype, (1, 12, 32760, 128)), 100)


def usual(device: str) -> list[Demand]:
    """A text encoder, SDXL's UNet and VAE, a vocoder, an upsampler, and a video model."""
    dtypes = ("float32", "bfloat16") if device == "cpu" else ("float16", "bfloat16", "float32")
    demands = (each for dtype in dtypes for each in _usual(dtype, device != "cpu"))
    return [replace(each, call=replace(each.call, device=device)) for each in demands]
