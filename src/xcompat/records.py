"""Frozen dataclasses to and from JSON values, checked against their annotations."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

Record = TypeVar("Record")
Reader = Callable[[Any], Any]

SCHEMA = 1
"""The `schema` number of every `--json` object and stored file."""


class Value:
    """Gives a dataclass its usual `eq` and `repr`. Compiling those for each class would slow a warm start."""

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__qualname__}({fields})"


def to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, (tuple, list)):
        return [to_json(item) for item in value]
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return value


def from_json(kind: type[Record], data: Any) -> Record:
    """Build a `kind`, or raise ValueError. Unknown keys are skipped, so newer files still open."""
    return typing.cast(Record, _reader(typing.cast(Any, kind))(data))


def _expect(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise ValueError(f"expected {kinds[0].__name__}, found {type(data).__name__}")
    return data


@functools.cache
def _reader(kind: Any) -> Reader:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda data: data
    if dataclasses.is_dataclass(kind):
        return _record_reader(kind)
    if origin is Literal:
        return functools.partial(_read_literal, parts)
    if origin in (typing.Union, types.UnionType):
        return functools.partial(_read_union, [_reader(part) for part in parts])
    if origin in (tuple, list):
        item = _reader(parts[0])
        return lambda data: origin(item(each) for each in _expect(data, list, tuple))
    if origin in (dict, Mapping):
        item = _reader(parts[1])
        return lambda data: {key: item(each) for key, each in _expect(data, dict).items()}
    if kind is float:  # By way of text, where a huge integer becomes infinity and not an OverflowError.
        return lambda data: data if type(data) is float else float(str(_expect(data, float, int)))
    return lambda data: _expect(data, kind)


def _read_literal(allowed: tuple[Any, ...], data: Any) -> Any:
    if data not in allowed:
        raise ValueError(f"expected one of {', '.join(map(str, allowed))}, found {str(data)[:40]!r}")
    return data


def _read_union(readers: list[Reader], data: Any) -> Any:
    problems = []
    for read in readers:
        try:
            return read(data)
        except ValueError as problem:
            problems.append(str(problem))
    raise ValueError(problems[0])


def _record_reader(kind: Any) -> Reader:
    readers = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}

    def read(data: Any) -> Any:
        values = {}
        for name, value in _expect(data, dict).items():
            if name in readers:
                try:
                    values[name] = readers[name](value)
                except ValueError as problem:
                    raise ValueError(f"{name}: {problem}") from None
        try:
            return kind(**values)
        except TypeError as problem:
            raise ValueError(str(problem).replace(".__init__()", " is")) from None

    return read
