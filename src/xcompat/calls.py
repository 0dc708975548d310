"""A torch call described without torch, so that it can be stored and made again in another process."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Fill = Literal["normal", "positive", "causal", "sparse", "masked_rows", "distinct", "boxes", "between_pixels"]


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None
    """None means contiguous."""
    offset: int = 0
    fill: Fill = "normal"
    """The masks ('causal', 'sparse', 'masked_rows') are boolean or additive, as `dtype` says."""
    scale: float = 1.0
    shift: float = 0.0
    needs_grad: bool = False
    repeat_axis: int | None = None
    """The axis along which the tensor is laid out `Call.repeats` times."""


@dataclass(frozen=True)
class Call:
    op: str
    """The name in reports: 'conv2d', 'sdpa_backward', ..."""
    function: str
    """The dispatcher's name for the overload: 'aten::lstm.input'."""
    dtype: str
    tensors: dict[str, TensorSpec]
    """By the schema's argument names; the items of a list are 'params.0', 'params.1', ..."""
    options: dict[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    repeats: int = 1
    """Makes a call of billions of elements whose right answer follows from a small one."""
    repeated_options: tuple[str, ...] = ()
    """Options that grow with the repeats, such as a depthwise convolution's groups."""

    def signature(self) -> str:
        """The same for all calls of this op that have the same shapes and options."""
        shapes = {name: spec.shape for name, spec in self.tensors.items()}
        return json.dumps([shapes, self.options], sort_keys=True, separators=(",", ":"))

    def size_class(self) -> str:
        """The same for calls of this op that are alike enough to share a fastest route."""
        if self.op.startswith("sdpa"):
            query, keys = self.tensors["query"].shape, self.tensors["key"].shape[-2]
            kind = "masked" if "attn_mask" in self.tensors else "unmasked"
            return f"{kind}, head {query[-1]}, {_length_class(query[-2])} x {_length_class(keys)}"
        size = f"size 4^{max(math.prod(next(iter(self.tensors.values())).shape), 1).bit_length() // 2}"
        if not self.op.startswith("conv"):
            return size
        out_channels, in_channels, *kernel = self.tensors["weight"].shape
        steps = [math.prod(self.options[name]) for name in ("stride", "dilation")]
        return (
            f"{in_channels} x {out_channels} channels, kernel {'x'.join(map(str, kernel))}, "
            f"stride {steps[0]}, dilation {steps[1]}, groups {self.options['groups']}, {size}"
        )

    def sizes(self) -> str:
        """The main shapes, and the steps of a convolution that are not 1."""
        shapes = [(name, spec.shape) for name, spec in self.tensors.items()][:4]
        steps = [(name, self.options.get(name, 1)) for name in ("stride", "dilation", "groups")]
        listed = [(name, step if isinstance(step, list | tuple) else [step]) for name, step in steps]
        shown = shapes + [(name, tuple(step)) for name, step in listed if set(step) - {1}]
        return ", ".join(f"{name} {'x'.join(map(str, numbers))}" for name, numbers in shown)

    def describe(self) -> str:
        return f"{self.op} in {self.dtype} on {self.device} ({self.sizes()})"


def _length_class(length: int) -> str:
    return next((f"up to {limit}" for limit in (512, 2048, 8192) if length <= limit), "over 8192")


class Observer(Protocol):
    """Calls may nest and may come from several threads. `end` also follows a call that raised."""

    def begin(self, call: Call, route: str) -> None: ...

    def end(self, call: Call) -> None: ...


@dataclass(frozen=True)
class Watch:
    """Tells `observer` of the first call of each signature, or, if `thorough`, of every call of every op."""

    observer: Observer
    thorough: bool = False
