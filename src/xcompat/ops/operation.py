"""What the router and the worker need to know about one intercepted op."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from xcompat.calls import Call, Exempt, Fill, TensorSpec
from xcompat.ops import (
    FAMILIES,
    LIBRARY,
    LIBRARY_ROUTES,
    family_name,
    overloads_of,
    part_of,
    private,
    refuse_without,
)
from xcompat.ops.family import Overloads
from xcompat.ops.route import TORCHS_OWN, Route, Run, map_tensors, map_values, tensors_in

if TYPE_CHECKING:
    from xcompat.ops.axes import Axes
    from xcompat.ops.comparison import Pick

Values = tuple[Any, ...]
"""The arguments of an op that needs no named tuple of its own."""
Args = TypeVar("Args", bound=tuple[Any, ...])
KernelOf = Callable[[str, str], private.Kernel | None]
HALF_TYPES = (torch.float16, torch.bfloat16)
GRID_LIMIT = 65535
INDEX_LIMIT = 2**31 - 1
_AUTOCAST_TYPES = (torch.float32, *HALF_TYPES)


class Guard(NamedTuple):
    """A test on a call's metadata, and what to do about the calls that it picks out."""

    id: str
    applies: Callable[[Any], bool]
    remedy: Callable[[Any, Callable[[Any], Any]], Any] | str | None = None
    """Takes the call and a function that runs a rewritten one. Or the route to take instead; None is the next."""


def needs_grad(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def spans(length: int, step: int) -> list[tuple[int, int]]:
    """(start, size) of each piece."""
    return [(start, min(step, length - start)) for start in range(0, length, step)]


def fingerprint(value: Any, with_floats: bool = True) -> tuple[Any, ...]:
    """All of some arguments but the values in their tensors."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.get_device(), value.requires_grad
    if isinstance(value, (list, tuple)):
        return tuple([fingerprint(each, with_floats) for each in value])
    return type(value), value if with_floats or not isinstance(value, (float, complex)) else None


def _as_json(value: Any) -> Any:
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, (torch.device, complex)) or (isinstance(value, float) and not math.isfinite(value)):
        return {type(value).__name__: str(value)}
    return value if isinstance(value, (bool, int, float, str)) else None


def from_json_value(value: Any) -> Any:
    """Undoes what `describe` does to an option."""
    if not isinstance(value, dict):
        return value
    ((kind, text),) = value.items()
    readers: dict[str, Callable[[str], Any]] = {"device": torch.device, "float": float, "complex": complex}
    return readers[kind](text) if kind in readers else getattr(torch, text)


class Shortcut(NamedTuple):
    """How calls with one key are run from now on, while torch's switches stand as they did."""

    switches: object
    run: private.Kernel
    route: str | None
    is_free: bool = False
    """Nothing stands against any route, so the switches do not matter."""


class Operation(Generic[Args]):
    """One dispatcher overload on one type of device."""

    overloads: ClassVar[Overloads]
    routes: ClassVar[Mapping[str, Route]]
    guards: ClassVar[tuple[Guard, ...]] = ()
    above_autocast: ClassVar[bool] = False
    """Autocast acts only on this op's parts, so its operands arrive uncast."""
    ambient: ClassVar[tuple[str, ...]] = ()
    """Arguments that repeat global flags and so do not describe the call."""
    fills: ClassVar[Mapping[str, Fill]] = {}
    """For the arguments that not just any values will do for."""

    def __init__(self, function: str, device_type: str, kernel_of: KernelOf) -> None:
        self.function, self.device_type, self.ops = function, device_type, self.overloads.ops
        self.parameters = private.parameters(function)
        self._keywords = [each.name for each in self.parameters if each.keyword_only]
        self._written = [at for at, each in enumerate(self.parameters) if each.is_written]
        self.returns_written = bool(self._written) and private.returns_written(function)
        self.exempt: Exempt | None = None
        """The calls that its faulty kernel gets right, which a split aims for."""
        self._positional = len(self.parameters) - len(self._keywords)
        self._overload = private.overload(function)
        self._current = kernel_of(function, device_type)
        self.original = self._current or self.original_on_old_torch
        self.autocast_dtype = private.autocast_reader(device_type)
        self.switches = private.library_switch(device_type)
        """Reads all process-wide state that `taken` depends on."""
        self.library = LIBRARY_ROUTES[
            "cpu" if device_type == "cpu" else "rocm" if private.IS_ROCM else "cuda"
        ]

    @property
    def keeps_original(self) -> bool:
        """Whether a call that is intercepted and left alone still runs exactly as it would have."""
        return self._current is not None

    def original_on_old_torch(self, *args: Any, **kwargs: Any) -> Any:
        """Before torch 2.9 an overridden kernel is out of reach, but its `out` twin is not."""
        return private.overload(f"{self.function}.out")(*args, **kwargs, out=args[0].new_empty(0))

    def make(self, values: Sequence[Any]) -> Args:
        """From one value for each parameter."""
        return cast(Args, tuple(values))

    def parse(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Args:
        rest = (kwargs.get(each.name, each.default) for each in self.parameters[len(args) :])
        return self.make([*args, *rest])

    def apply(self, kernel: private.Kernel, args: Sequence[Any]) -> Any:
        keywords = dict(zip(self._keywords, args[self._positional :], strict=False))
        return kernel(*args[: self._positional], **keywords)

    def stock(self, args: Args) -> Any:
        """What torch does without xcompat."""
        return self.apply(self.original, args)

    def enter(self, args: Args) -> Any:
        """The call as an app makes it, through whatever is installed."""
        return self.apply(self._overload, args)

    def key(self, *args: Any, **kwargs: Any) -> Hashable:
        """Equal for calls that every guard and rule treats alike. This is the hot path."""
        return fingerprint(args), tuple(kwargs), fingerprint(list(kwargs.values())), torch.is_grad_enabled()

    def lead(self, args: Args) -> Tensor:
        """The operand whose device and dtype are the call's."""
        first: Tensor = args[0]
        return first

    def inner_dtypes(self, args: Args) -> tuple[torch.dtype, ...]:
        """Those that autocast may give the kernel in place of the call's own, with autocast's own first."""
        return ()

    def named(self, args: Args) -> dict[str, Any]:
        return {parameter.name: value for parameter, value in zip(self.parameters, args, strict=False)}

    def written(self, args: Args) -> list[int]:
        """The places of the arguments that the call changes."""
        return self._written

    def spelled_out(self, args: Args) -> Args:
        """With a dtype that torch would infer filled in, so that it can be widened."""
        return args

    def axes(self, args: Args) -> Axes | None:
        from xcompat.ops.axes import axes_by_schema

        return axes_by_schema(self.function, self.named(args), private.has_tag(self.function, "pointwise"))

    def slices(
        self, args: Args, outputs: list[Any], spot: tuple[int, ...] | None
    ) -> Iterator[tuple[Args, Pick]]:
        from xcompat.ops.comparison import slices

        return slices(self, args, outputs, spot)

    def results(self, args: Args, output: Any) -> list[Any]:
        """What the call returned, as a list, or else what it wrote."""
        listed = list(output) if isinstance(output, (list, tuple)) else [output]
        return list(tensors_in([args[at] for at in self.written(args)])) if output is None else listed

    def meaningful(self, args: Args, outputs: list[Any]) -> list[Any]:
        wanted = self.named(args).get("output_mask") or [True] * len(outputs)
        return [each if is_wanted else None for each, is_wanted in zip(outputs, wanted, strict=False)]

    def why_incomparable(self, args: Args) -> str:
        named = self.named(args)
        drops = any(name.startswith("dropout") and value for name, value in named.items()) and named.get(
            "train", True
        )
        return "its result is random" if drops else ""

    def exact(self, args: Args) -> Any:
        """The right result of an app's call, whose operands are on the CPU in float64."""
        return self.enter(args)

    def other_answers(self, args: Args, right: Tensor) -> Iterator[Tensor]:
        """Where `exact` has met ties: its first result with each broken another way."""
        return iter(())

    def op(self, args: Args) -> str:
        return self.ops[-1] if needs_grad(args) else self.ops[0]

    def parts(self, args: Args) -> list[Args]:
        """The calls, each with its own route, whose results `join` makes into this one's."""
        return [args]

    def join(self, results: list[Any]) -> Any:
        return results[0]

    def is_valid(self, args: Args) -> bool:
        """False leaves the call to torch, for its own error."""
        return len({tensor.device for tensor in tensors_in(args)}) == 1

    def taken(self, args: Args) -> str:
        """The route that torch would take by itself."""
        return "native"

    def with_current_flags(self, args: Args) -> Args:
        return args

    def route(self, name: str) -> Route:
        if own := self.routes.get(name) or self.routes.get(LIBRARY if name == self.library else ""):
            return own
        from xcompat.ops.generic_routes import ROUTES

        return ROUTES.get(name, TORCHS_OWN)

    def objections(self, route: str, args: Args, taken: str) -> list[str]:
        """Why the route cannot run the call. It can if there are none."""
        return [] if route == taken else list(self.route(route).objections(self, self._as_routes_get(args)))

    def is_stock(self, route: str, args: Args, taken: str) -> bool:
        """Whether the route does just what torch would."""
        return route == taken and self.routes.get(route, TORCHS_OWN).fits_whole(args)

    def ranked(self, routes: list[str], args: Args) -> list[str]:
        """The policy's routes in the best order for this call."""
        return routes

    def candidates(
        self, args: Args, taken: str, routes: Sequence[str], avoid: Collection[str], *, rank: bool
    ) -> Iterator[str]:
        """The routes that can run the call, in the order to try them. torch's own leads unless it is avoided."""
        order = list(routes) if taken in avoid else [taken, *routes]
        order = self.ranked(order, args) if rank else order
        return (route for route in dict.fromkeys(order) if not self.objections(route, args, taken))

    def layout(self, like: Args, taken: str) -> Callable[[Any], Any]:
        """Gives another route's result the strides of torch's own, since apps call `view` on it."""
        return lambda output: output

    def runner(self, route: str, like: Args, taken: str, budget: int | None = None) -> Run:
        """For calls with the key of `like`, whose tensors it must not keep alive."""
        if budget is None and self.is_stock(route, like, taken):
            return self.stock
        run, laid_out = self.route(route).kernel(self, like, budget), self.layout(like, taken)
        return lambda args: laid_out(run(args))

    def run(self, route: str, args: Args, taken: str, budget: int | None = None) -> Any:
        return self.runner(route, args, taken, budget)(args)

    def prepared(self, route: str, like: Args, taken: str) -> private.Kernel:
        """`runner` as a kernel for the dispatcher."""
        run = self.runner(route, self._as_routes_get(like), taken)
        return lambda *args, **kwargs: self.without_autocast(run, self.parse(args, kwargs))

    def as_fast_path(self, route: str, args: Args, taken: str) -> Callable[[], object] | None:
        """The call as an app's fast path would make it on `route`, if that adds nothing to any route."""
        return None

    def comparable(self, args: Args, output: Any) -> Any:
        """Of an op with several right results: a form that they all share."""
        return output

    def autocast(self, values: Any, cast: Callable[[Tensor, torch.dtype], Tensor] = Tensor.to) -> Any:
        """The operands as autocast would make them."""
        dtype = self.autocast_dtype()
        if dtype is None:
            return values
        return map_tensors(lambda each: cast(each, dtype) if each.dtype in _AUTOCAST_TYPES else each, values)

    def _as_routes_get(self, args: Args) -> Args:
        return self.make(self.autocast(args)) if self.above_autocast else args

    def without_autocast(self, run: Callable[[Args], Any], args: Args) -> Any:
        """A route gets its operands cast, and then picks its own precision."""
        if not private.may_autocast():
            return run(args)
        args = self._as_routes_get(args)
        with private.no_autocast():
            return run(args)

    def describe(self, args: Args) -> Call:
        tensors, options = {}, {}
        for parameter, value in zip(self.parameters, args, strict=False):
            if isinstance(value, Tensor):
                tensors[parameter.name] = self.describe_tensor(parameter.name, value)
            elif any(True for _ in tensors_in(value)):
                listed = ((index, each) for index, each in enumerate(value) if each is not None)
                tensors |= {
                    f"{parameter.name}.{index}": self.describe_tensor(parameter.name, each)
                    for index, each in listed
                }
            elif value is not None and parameter.name not in self.ambient:
                options[parameter.name] = map_values(
                    _as_json, list(value) if isinstance(value, tuple) else value
                )
        lead = self.lead(args)
        return Call(self.op(args), self.function, dtype_name(lead.dtype), tensors, options, str(lead.device))

    def describe_tensor(self, name: str, tensor: Tensor) -> TensorSpec:
        return TensorSpec(
            tuple(tensor.shape),
            dtype_name(tensor.dtype),
            None if tensor.is_contiguous() else tensor.stride(),
            int(tensor.storage_offset()) % 64,
            "sparse" if tensor.dtype == torch.bool else self.fills.get(name, "normal"),
            needs_grad=tensor.requires_grad
            and torch.is_grad_enabled()
            and private.is_composite(self.function),
        )


@functools.cache
def operation_types(family: str) -> tuple[type[Operation[Any]], ...]:
    """The family's half that needs torch, checked against the other."""
    types, declared = tuple(part_of(family, "operation")), FAMILIES[family]
    routes = {(op, route) for each in types for op in each.overloads.ops for route in each.routes}
    guards = {guard.id for each in types for guard in each.guards}
    served = {each.overloads for each in types}
    missing = [
        *(f"overloads and an operation for {each.functions[0]}" for each in served ^ set(declared.overloads)),
        *(f"the guard {guard.id} in the overloads of {each.overloads.ops[0]}" for each in types for guard in each.guards
          if not each.overloads.may_refuse and guard.id not in each.overloads.guards),
        *(f"the route {each.name} of {op.name}" for op in declared.ops for each in (*op.routes, *op.learnable)
          if (op.name, each.name) not in routes),
        *(f"a guard and a quirk named {name}" for name in guards ^ {quirk.id for quirk in declared.quirks}),
    ]  # fmt: skip
    refuse_without(family, missing)
    return types


@functools.cache
def operation_type(function: str) -> type[Operation[Any]]:
    from xcompat.ops.any_op.base import AnyOp

    overloads = overloads_of(function)
    known = (each for each in operation_types(family_name(overloads.ops[0])) if each.overloads == overloads)
    return next(known, None) or type("AnyOp", (AnyOp,), {"overloads": overloads})


def operation_for(
    function: str, device_type: str, kernel_of: KernelOf = private.current_kernel
) -> Operation[Any]:
    """Once the overload is overridden, `kernel_of` must give the kernels from before that."""
    return operation_type(function)(function, device_type, kernel_of)
