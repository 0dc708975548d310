"""The registry. Each folder here is a family of ops, and every table is derived from them. No torch."""

import functools
import importlib
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from xcompat.calls import Call
from xcompat.ops.any_op import op_named, overloads_named
from xcompat.ops.cases import with_gradients
from xcompat.ops.family import DTYPES as DTYPES
from xcompat.ops.family import GENERIC_ROUTES, Family, Op, Overloads, RouteSpec
from xcompat.ops.family import LIBRARY as LIBRARY

LIBRARY_ROUTES = {"cuda": "cudnn", "zluda": "cudnn", "rocm": "miopen", "cpu": "onednn"}
LIBRARY_WORDS = {"cudnn": "cuDNN", "miopen": "MIOpen", "onednn": "oneDNN"}
_TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 1e-2, "bfloat16": 5e-2}
_WITH_TF32 = 5e-3
_PARTS = {"__init__": "FAMILY", "operation": "OPERATIONS", "reference": "REFERENCES"}
_Value = TypeVar("_Value")


def refuse_without(family: str, missing: Iterable[str]) -> None:
    if lacks := ", ".join(missing):
        raise ImportError(f"The op family {family!r} is incomplete: it lacks {lacks}.")


def part_of(family: str, module: str) -> Any:
    """What one of the family's three modules declares."""
    found = vars(importlib.import_module(f"{__name__}.{family}.{module}".removesuffix(".__init__")))
    refuse_without(family, [f"{_PARTS[module]} in {module}.py"] * (_PARTS[module] not in found))
    return found[_PARTS[module]]


def _discover() -> dict[str, Family]:
    families: dict[str, Family] = {}
    for folder in os.scandir(__path__[0]):
        if folder.is_dir() and (files := [each for each in os.listdir(folder) if each.endswith(".py")]):
            refuse_without(folder.name, (f"{part}.py" for part in _PARTS if f"{part}.py" not in files))
            family = families[folder.name] = part_of(folder.name, "__init__")
            bare = (each.functions for each in family.overloads if isinstance(each.functions, str))
            refuse_without(folder.name, (f"a tuple around {function!r}" for function in bare))
    return dict(sorted(families.items(), key=lambda each: (each[1].rank or len(families), each[0])))


def _once_each(pairs: Iterable[tuple[str, _Value]]) -> dict[str, _Value]:
    table: dict[str, _Value] = {}
    for name, value in pairs:
        if name in table:
            raise ImportError(f"The op families declare {name!r} twice: see {table[name]} and {value}.")
        table[name] = value
    return table


class _Ops(dict[str, Op]):
    """Lists the ops that the probe tests, and also answers for any function of the dispatcher."""

    def __missing__(self, name: str) -> Op:
        if not is_dispatcher_name(name):
            raise KeyError(name)
        return op_named(name)


def is_dispatcher_name(op: str) -> bool:
    return op.startswith("aten::") and op[6:].replace(".", "_", 1).isidentifier()


FAMILIES = _discover()
OPS = _Ops({op.name: op for family in FAMILIES.values() for op in family.ops})
_FAMILY_NAMES = _once_each((op.name, name) for name, family in FAMILIES.items() for op in family.ops)
OVERLOADS = tuple(overloads for family in FAMILIES.values() for overloads in family.overloads)
_BY_FUNCTION = _once_each((function, each) for each in OVERLOADS for function in each.functions)
QUIRKS = tuple(quirk for family in FAMILIES.values() for quirk in family.quirks)
FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "onednn.enabled"),
    *dict.fromkeys(route.flag for op in OPS.values() for route in op.routes if route.flag),
)


def is_op(name: str) -> bool:
    return name in OPS or is_dispatcher_name(name)


def family_name(op: str) -> str:
    return _FAMILY_NAMES.get(op, "any_op")


def family_of(op: str) -> Family:
    return FAMILIES[family_name(op)]


def overloads_of(function: str) -> Overloads:
    return _BY_FUNCTION.get(function) or overloads_named(function)


def library_flag(runtime: str) -> str:
    return "onednn.enabled" if runtime == "cpu" else "cudnn.enabled"


@functools.cache
def routes_of(op: str, runtime: str) -> tuple[RouteSpec, ...]:
    library = LIBRARY_ROUTES[runtime]
    named: dict[str, Any] = {"name": library, "words": LIBRARY_WORDS[library], "flag": library_flag(runtime)}
    present = (route for route in OPS[op].routes if runtime in route.runtimes)
    return tuple(route._replace(**named) if route.name == LIBRARY else route for route in present)


def builtin_routes(op: str, runtime: str) -> list[str]:
    """Those that torch may take by itself. It falls back on the last."""
    return [route.name for route in routes_of(op, runtime) if route.builtin]


def plain_routes(op: str, runtime: str) -> list[str]:
    """torch's own, and those of xcompat that are made of simple ops and so may be taken untested."""
    return [each.name for each in routes_of(op, runtime) if each.is_usual and not each.needs]


def all_routes(op: str, runtime: str) -> list[str]:
    """Its own, then those of any op."""
    usual = (each for each in routes_of(op, runtime) if not each.last_resort)
    return [
        route.name for route in (*usual, *OPS[op].learnable, *GENERIC_ROUTES) if runtime in route.runtimes
    ]


def is_route(op: str, route: str) -> bool:
    return any(route in all_routes(op, runtime) for runtime in LIBRARY_ROUTES)


def route_words(op: str, route: str) -> str:
    own = (
        each.words for each in (*OPS[op].routes, *OPS[op].learnable, *GENERIC_ROUTES) if each.name == route
    )
    return next(own, LIBRARY_WORDS.get(route, route))


def cases_for(op: str, dtype: str, device: str = "cpu", card: str = "") -> dict[str, Call]:
    """The calls that the probe makes, by name: the apps' kinds of call, at small sizes."""
    forward = OPS[op].follows
    cases = family_of(op).cases(forward or op, dtype, card).items()
    return {name: replace(with_gradients(call) if forward else call, device=device) for name, call in cases}


def tolerance(call: Call) -> float:
    """How far from float64 a right result may be, relative to its largest value."""
    on_gpu = call.dtype == "float32" and call.device != "cpu"
    usual = _WITH_TF32 if on_gpu else _TOLERANCES.get(call.dtype, _TOLERANCES["float32"])
    return usual * OPS[call.op].tolerance
