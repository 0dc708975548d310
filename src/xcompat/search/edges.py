"""What all families of drawn calls share. A draw is an ordinary call with a few named edges applied."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from random import Random
from typing import NamedTuple

from xcompat.calls import Call, TensorSpec
from xcompat.ops.cases import strides_in_order

PAST_GRID_LIMIT = (65535, 65536, 65537, 70000, 131073)


class Draw(NamedTuple):
    call: Call
    edges: tuple[str, ...]


def _offset(random: Random, spec: TensorSpec) -> TensorSpec:
    return replace(spec, offset=random.choice((1, 2, 3, 4, 8)))


def _padded(random: Random, spec: TensorSpec) -> TensorSpec:
    """A slice of a tensor that is longer along one axis."""
    shape = list(spec.shape)
    shape[random.choice((-1, -1, random.randrange(len(shape))))] += random.choice((1, 2, 4, 8))
    return replace(spec, strides=strides_in_order(shape, range(len(shape))))


def _permuted(random: Random, spec: TensorSpec) -> TensorSpec:
    order = random.sample(range(len(spec.shape)), len(spec.shape))
    return replace(spec, strides=strides_in_order(spec.shape, order))


def _strides(spec: TensorSpec) -> tuple[int, ...]:
    return spec.strides or strides_in_order(spec.shape, range(len(spec.shape)))


def _expanded(random: Random, spec: TensorSpec) -> TensorSpec:
    flat = random.sample(range(len(spec.shape)), random.choice((1, 1, len(spec.shape))))
    return replace(
        spec, strides=tuple(0 if axis in flat else step for axis, step in enumerate(_strides(spec)))
    )


def _every_other(random: Random, spec: TensorSpec) -> TensorSpec:
    return replace(spec, strides=tuple(2 * stride for stride in _strides(spec)))


def _odd_unit_strides(random: Random, spec: TensorSpec) -> TensorSpec:
    """The stride of an axis of size 1 can be anything."""
    pairs = zip(spec.shape, _strides(spec), strict=True)
    strides = tuple(random.choice((1, 3, 7)) if size == 1 else stride for size, stride in pairs)
    return replace(spec, strides=strides)


_LAYOUTS: dict[str, Callable[[Random, TensorSpec], TensorSpec]] = {
    "offset": _offset,
    "sliced": _padded,
    "permuted": _permuted,
    "expanded": _expanded,
    "every other": _every_other,
    "odd unit strides": _odd_unit_strides,
}


def sometimes_odd(random: Random, draw: Draw, choices: Iterable[tuple[str, ...]]) -> Draw:
    """Now and then, give one group of operands from `choices` an unusual place in memory."""
    if random.random() >= 0.45:
        return draw
    tensors = dict(draw.call.tensors)
    names = random.choice([group for group in choices if all(name in tensors for name in group)])
    layout, seed = random.choice(list(_LAYOUTS)), random.random()
    for name in names:
        if tensors[name].shape and 0 not in tensors[name].shape:
            tensors[name] = _LAYOUTS[layout](Random(seed), tensors[name])
    return Draw(replace(draw.call, tensors=tensors), (*draw.edges, f"{'+'.join(names)} {layout}"))


def some_of(random: Random, edges: tuple[str, ...]) -> list[str]:
    """Few at a time, so that a fault points at its cause."""
    return sorted(set(random.choices(edges, k=random.choice((0, 1, 1, 1, 2, 2, 3)))))


def with_output_gradient(call: Call, shape: tuple[int, ...], scale: float = 1.0) -> Call:
    return replace(call, tensors=call.tensors | {"gradient": TensorSpec(shape, call.dtype, scale=scale)})
