"""The calls to tune for: those of the usual apps, or those that one command made."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from xcompat.calls import Call
from xcompat.ops import FAMILIES, family_of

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
    return family_of(call.op).work(call)


def _most_at_stake_first(demands: Iterable[Demand]) -> list[Demand]:
    return sorted(demands, key=lambda each: (-each.novelty, -each.calls * (_work(each.call) + _LAUNCH)))


def grouped(counted: Iterable[tuple[Call, int]]) -> list[Demand]:
    """By size class, each represented by its call of median work; those with most at stake first."""
    classes: dict[tuple[str, ...], dict[str, tuple[Call, int]]] = defaultdict(dict)
    for call, count in counted:
        shapes = classes[call.device, call.op, call.dtype, call.size_class()]
        shapes[call.signature()] = call, count + shapes.get(call.signature(), (call, 0))[1]
    demands = []
    for shapes in classes.values():
        calls = sorted((call for call, _ in shapes.values()), key=_work)
        total = sum(count for _, count in shapes.values())
        demands.append(Demand(calls[len(calls) // 2], total, len(shapes)))
    return _most_at_stake_first(demands)


def usual(device: str) -> list[Demand]:
    dtypes = ("float32", "bfloat16") if device == "cpu" else ("float16", "bfloat16", "float32")
    demands = []
    for dtype in dtypes:
        usage = (each for family in FAMILIES.values() for each in family.usual(dtype, device != "cpu"))
        demands += _most_at_stake_first(Demand(replace(call, device=device), *use) for call, *use in usage)
    return demands
