"""What a family of ops declares without torch."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from xcompat.calls import Call

DTYPES = ("float32", "float16", "bfloat16")
USUAL_DTYPES = ("float32", "float16")
IN_MOST_MODELS = "most models"
"""The company of the small ops that nearly every image model has."""
GPUS = ("cuda", "zluda", "rocm")
RUNTIMES = (*GPUS, "cpu")
LIBRARY = "library"
"""Stands for the runtime's own library until `routes_of` names it."""


class RouteSpec(NamedTuple):
    name: str
    words: str
    builtin: bool = False
    """torch may take it by itself."""
    needs: str | None = None
    """The op whose library route this one is built on."""
    last_resort: bool = False
    """Probed only when nothing else works."""
    runtimes: tuple[str, ...] = RUNTIMES
    flag: str | None = None
    """The process-wide switch that allows torch to take it."""
    slow_to_start: bool = False
    """Its first call compiles or loads kernels, so the probe makes it beside the others."""
    drawback: str = ""
    """Why a GPU's calls are not left to torch where this is the only one of its routes."""
    compiles: Callable[[str, str], dict[str, Call]] | None = None
    """Gives cases for the kernels that it compiles for large calls. Probed only where no route before it works."""
    rebuilt_as: str | None = None
    """Of a route that only torch can choose: the one that calls the same kernels when a setting asks for it."""

    @property
    def is_usual(self) -> bool:
        """Whether every probe tries it."""
        return not (self.last_resort or self.compiles)


ON_LIBRARY = RouteSpec(LIBRARY, "the library", builtin=True)
NATIVE = RouteSpec("native", "torch's own kernel", builtin=True)
DECOMPOSED = RouteSpec("decomposed", "simpler operations")
AS_PRODUCTS = RouteSpec("matmul", "matrix products")
ON_TRITON = RouteSpec("triton", "xcompat's Triton kernel", runtimes=GPUS)
LAST_RESORTS = (
    RouteSpec("float32", "the same op in float32", last_resort=True),
    RouteSpec("cpu", "the CPU", last_resort=True, runtimes=GPUS),
)
GENERIC_ROUTES = (
    RouteSpec("contiguous", "contiguous copies of its operands"),
    RouteSpec("split", "the same op in smaller pieces"),
    RouteSpec("decomposition", "torch's own formula in simpler operations"),
    LAST_RESORTS[0],
    RouteSpec("float64", "the same op in float64"),
    LAST_RESORTS[1],
)
"""Any op can take these once it has failed in an app. The probe does not try them."""


class Op(NamedTuple):
    name: str
    kind: str
    """Ops of one kind run on the same library code, so they tend to break together."""
    words: str
    routes: tuple[RouteSpec, ...]
    """Best first."""
    follows: str | None = None
    """The forward op whose route this backward pass must share."""
    variant: int = 0
    """Its place among the ops of its kind, the most used first."""
    tolerance: float = 1.0
    """A multiple of the dtype's, for an op that rounds more often between input and output."""
    descriptors: tuple[int | str, ...] = ()
    """Those of cuDNN and MIOpen that its library route cannot do without."""
    planning_seconds: float | None = None
    """What a healthy library may spend on a new shape. The probe times only the ops that give it."""
    tunable: bool = False
    underlies_others: bool = False
    package: str | None = None
    """The one that brings it, if that is not torch."""
    up_front: tuple[str, ...] = ()
    """The dtypes that configure() waits for, since a repair must be known before torch starts."""
    company: str = ""
    """An app that uses one op of a company soon needs the others, so they are tested together."""
    learnable: tuple[RouteSpec, ...] = ()
    """Quick routes that suit only some values. Like the generic ones, they are tried only on a call that failed."""

    @property
    def is_gradient(self) -> bool:
        return "_backward" in self.name


def with_backward(name: str, words: str, *routes: RouteSpec, **facts: object) -> tuple[Op, Op]:
    forward, backward = Op(name, name, words, routes, **facts), f"{name}_backward"  # type: ignore[arg-type]
    return forward, forward._replace(
        name=backward,
        kind=backward,
        words=f"{words}'s gradient",
        follows=name,
        up_front=(),
        company="",
        learnable=(),
    )


class Overloads(NamedTuple):
    """The dispatcher's functions that one `Operation` serves. They are intercepted before that is loaded."""

    functions: tuple[str, ...]
    ops: tuple[str, ...]
    guards: tuple[str, ...] = ()
    """Those for whose sake they are intercepted even where the probe finds no fault."""
    may_refuse: bool = False
    """A library behind them may refuse a call that the probe never saw, so they are always intercepted."""
    gradient_kernels: tuple[str, ...] = ()
    """Of an op that models call very often: what is intercepted in its place while only its gradient is untested."""
    needs_original: bool = False
    """The operation cannot do without torch's own kernel, which an override hides before torch 2.9."""
    interception: str = ""
    """The family's module whose `intercept` does more than override the functions."""


class Quirk(NamedTuple):
    """A fault that depends on the call, known from a search or a report. A guard has the same id."""

    id: str
    problem: str
    runtimes: tuple[str, ...]
    routes: tuple[str, ...]
    evidence: str
    witnesses: Callable[[], list[Call]]
    """Calls that show it. Where all of them are right, its guard retires."""
    since: str = "2.1"
    last_seen: str = "2.11"
    """The newest torch known to have it. On a newer one the probe looks again, if that is safe."""
    fixed_in: str | None = None
    architectures: str | tuple[str, ...] = ""
    """Prefixes, such as 'gfx11'."""
    unsafe: bool = False
    """Its witnesses may access memory illegally or need gigabytes, so only `--full` runs them."""


SEEN_ON_H100, SEEN_ON_H200 = "H100, torch 2.11.0, cuDNN 9.19", "H200, torch 2.11.0, cuDNN 9.19"
TORCH_ISSUE = "https://github.com/pytorch/pytorch/issues/"


class Usage(NamedTuple):
    """How often an app makes calls of one size class, and in how many shapes."""

    call: Call
    calls: int
    shapes: int = 1


def elements(call: Call) -> int:
    return math.prod(next(iter(call.tensors.values())).shape)


def size_by_elements(call: Call) -> str:
    return f"size 4^{max(elements(call), 1).bit_length() // 2}"


class Family(NamedTuple):
    ops: tuple[Op, ...]
    overloads: tuple[Overloads, ...]
    cases: Callable[[str, str, str], dict[str, Call]]
    """Takes an op that follows no other, a dtype and a card's name. The most common kind of call is first."""
    reproducer: Callable[[Call, str], str]
    """Takes a case and a route. Gives public torch code on the case's tensors, whose last line is the call."""
    quirks: tuple[Quirk, ...] = ()
    entries: Mapping[str, str] = {}
    """For a function that it intercepts below the one that apps call: that one."""
    rank: int | None = None
    """Its place among the families that the probe's screen always shows."""
    slack: Callable[[Call], float] = lambda call: 1.0
    """A multiple of the tolerance, for values on which every route loses digits."""
    traits: Callable[[Call], tuple[str, ...]] = lambda call: ()
    """The kinds of call, in words, that it is one of and that have kernels of their own. A ban may keep to one."""
    large_reference_on_device: bool = False
    cpu_judges_gpu: bool = False
    """torch's float64 kernel is quicker than the definition, and is not on trial where a GPU is."""
    replayable: Callable[[Call], Call | None] = lambda call: call
    """An app's call, changed so that random operands have one right answer."""
    selector: Callable[[str, str], str] = lambda route, torch_version: ""
    """A reproducer's context manager that makes torch take the route."""
    size_class: Callable[[Call], str] = size_by_elements
    work: Callable[[Call], float] = elements
    """About how many multiplications the call takes."""
    grown: Callable[[Call, int], Call] = lambda call, steps: call
    """The same kind of call, some steps longer, which no library has planned yet."""
    timed_case: Callable[[str, str], Call | None] = lambda op, dtype: None
    """A call large enough for a ruinous kernel to show on a GPU."""
    usual: Callable[[str, bool], Iterable[Usage]] = lambda dtype, on_gpu: ()
    """What the usual apps call, for `xcompat tune`."""
