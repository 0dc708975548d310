"""Messages between processes are frozen dataclasses. Those here tell of a child's life and carry its tasks."""

import importlib
from dataclasses import dataclass, field
from typing import Any

from xcompat.records import from_json, to_json

Packed = dict[str, Any]


def pack(message: object) -> Packed:
    return {"type": f"{type(message).__module__}:{type(message).__name__}", **to_json(message)}


def unpack(packed: Packed) -> Any:
    module, _, name = packed["type"].partition(":")
    return from_json(getattr(importlib.import_module(module), name), packed)


@dataclass(frozen=True)
class Born:
    pid: int


@dataclass(frozen=True)
class Order:
    """Asks the process `pid` for `run(task)` of `module`."""

    id: int
    pid: int | None
    background: bool
    module: str
    task: Packed


@dataclass(frozen=True)
class Phase:
    name: str


@dataclass(frozen=True)
class Answer:
    id: int
    reply: Packed = field(default_factory=dict)
    traceback: str = ""


@dataclass(frozen=True)
class Exited:
    code: int
    gone: bool = False
    """The child itself has ended, and not just a fork that it will replace."""
