"""A torch call described without torch, so that it can be stored and made again in another process."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from xcompat.records import Value

Fill = Literal["normal", "positive", "causal", "sparse", "masked_rows", "distinct", "boxes", "between_pixels"]
REMEMBERED_SIGNATURES = 8192


@dataclass(frozen=True, eq=False, repr=False)
class TensorSpec(Value):
    """An operand's layout, and how to make up its values."""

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


@dataclass(frozen=True, eq=False, repr=False)
class Call(Value):
    """One op with its operands and options."""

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
    module: str = ""
    """Where in the app's model it was made."""

    @property
    def lead_shape(self) -> tuple[int, ...]:
        return next((spec.shape for spec in self.tensors.values()), ())

    def signature(self) -> str:
        """The same for all calls of this op that have the same shapes and options."""
        shapes = {name: spec.shape for name, spec in self.tensors.items()}
        return json.dumps([shapes, self.options], sort_keys=True, separators=(",", ":"))

    def size_class(self) -> str:
        """The same for calls of this op that are alike enough to share a fastest route."""
        from xcompat.ops import family_of

        return family_of(self.op).size_class(self)

    def sizes(self) -> str:
        """The main shapes, and the steps of a convolution that are not 1."""
        shapes = [(name, spec.shape) for name, spec in self.tensors.items()][:4]
        steps = [(name, self.options.get(name, 1)) for name in ("stride", "dilation", "groups")]
        listed = [(name, step if isinstance(step, list | tuple) else [step]) for name, step in steps]
        shown = shapes + [(name, tuple(step)) for name, step in listed if set(step) - {1}]
        return ", ".join(f"{name} {'x'.join(map(str, numbers)) or 'a number'}" for name, numbers in shown)

    def describe(self) -> str:
        return f"{self.op} in {self.dtype} on {self.device} ({self.sizes()})"


@dataclass(frozen=True, eq=False, repr=False)
class Exempt(Value):
    """The calls that a faulty kernel was seen to get right. Any one of the three kinds is enough."""

    elements: int = 0
    """Small ones: the first operand has at most so many elements, and the largest at most `largest`."""
    largest: int = 0
    sides: dict[str, int] = field(default_factory=dict)
    """The first operand's limits along some axes, counted from the end."""
    contiguous: bool = False
    without_bias: bool = False

    def by_size(self, call: Call) -> bool:
        shapes = [spec.shape for spec in call.tensors.values()]
        if not shapes or math.prod(shapes[0]) > self.elements or max(map(math.prod, shapes)) > self.largest:
            return False
        return all(
            len(shapes[0]) < -int(axis) or shapes[0][int(axis)] <= most for axis, most in self.sides.items()
        )

    def covers(self, call: Call) -> bool:
        is_plain = self.contiguous and all(spec.strides is None for spec in call.tensors.values())
        return is_plain or (self.without_bias and "bias" not in call.tensors) or self.by_size(call)


class Observer(Protocol):
    """Calls may nest and may come from several threads. `end` also follows a call that raised."""

    def begin(self, call: Call, route: str) -> None: ...

    def end(self, call: Call) -> None: ...


@dataclass(frozen=True, eq=False, repr=False)
class Watch(Value):
    """Tells `observer` of the first call of each signature, or, if `thorough`, of every call of every op."""

    observer: Observer
    thorough: bool = False
    on_fault: Callable[[Call], object] | None = None
    """Hears of a call whose kernel is missing or fails it, or after which the GPU's context is dead."""
    inspect: Callable[[Any, Any, Callable[[], Any]], Any] | None = None
    """Takes an operation, its arguments and a function that makes the call. Gives the app its result."""
    is_repeating: Callable[[], bool] = bool
    """Whether the watch already has this thread's call in view, so that it may take a shortcut."""
