"""Learned and tuned decisions on disk. Each belongs to one stack and lapses with it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xcompat import storage
from xcompat.calls import Call
from xcompat.errors import XcompatError
from xcompat.policy.model import Decision
from xcompat.records import SCHEMA, from_json, to_json

_LEARNED, _TUNED = "learned", "tuned"


@dataclass(frozen=True)
class LearnedRule:
    id: str
    stack: str
    call: Call
    decision: Decision


def _store(folder: str, name: str, body: dict[str, object]) -> None:
    if not storage.store(folder, name, {"schema": SCHEMA, **body}):
        raise XcompatError(
            f"Cannot write to {storage.cache_dirs()[0]}. Set XCOMPAT_CACHE_DIR to a folder of your own."
        )


def _learned_files() -> Iterator[str]:
    for root in storage.cache_dirs():
        with contextlib.suppress(OSError):
            yield from sorted(name for name in os.listdir(root / _LEARNED) if name.endswith(".json"))


def learned(stack: str = "") -> list[LearnedRule]:
    """Of one stack, or of all."""
    rules = []
    for name in dict.fromkeys(_learned_files()):
        if name.startswith(stack):
            with contextlib.suppress(TypeError, KeyError, ValueError):
                rules.append(from_json(LearnedRule, storage.load(_LEARNED, name)["rule"]))
    return rules


def add_learned(rule: LearnedRule) -> None:
    _store(_LEARNED, f"{rule.stack}-{rule.id}.json", {"rule": to_json(rule)})


def remove_learned(rule: LearnedRule) -> None:
    for root in storage.cache_dirs():
        (root / _LEARNED / f"{rule.stack}-{rule.id}.json").unlink(missing_ok=True)


def tuned(stack: str) -> tuple[Decision, ...]:
    try:
        return tuple(from_json(Decision, each) for each in storage.load(_TUNED, f"{stack}.json")["decisions"])
    except (TypeError, KeyError, ValueError):
        return ()


def set_tuned(stack: str, decisions: Sequence[Decision]) -> None:
    _store(_TUNED, f"{stack}.json", {"decisions": to_json(decisions)})


def decisions_for(stack: str, with_tuned: bool = True) -> tuple[Decision, ...]:
    return (*(rule.decision for rule in learned(stack)), *(tuned(stack) if with_tuned else ()))
