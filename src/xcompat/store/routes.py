"""Learned and tuned decisions, and the findings of `check`, on disk. Each belongs to one stack and lapses with it."""

import contextlib
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from xcompat.calls import Call
from xcompat.errors import XcompatError
from xcompat.ops import DTYPES, OPS, is_op, is_route
from xcompat.policy.model import Decision
from xcompat.probing.results import CheckFinding, Result
from xcompat.records import SCHEMA, from_json, to_json
from xcompat.store import cache
from xcompat.store.aliases import aliases
from xcompat.text import shorten

_LEARNED, _TUNED, _FINDINGS = "learned", "tuned", "findings"
_KEPT_FINDINGS = 32


@dataclass(frozen=True)
class LearnedRule:
    id: str
    stack: str
    call: Call
    decision: Decision
    others: tuple[Decision, ...] = ()
    """For other dtypes that failed alike, and for the same call with gradients."""

    @property
    def decisions(self) -> tuple[Decision, ...]:
        return self.decision, *self.others


Record = TypeVar("Record", bound=LearnedRule | CheckFinding | tuple[Decision, ...])


def _store(folder: str, stack: str, ending: str, body: dict[str, object], keep: int = 0) -> None:
    """It takes the place of its namesakes under the stack's other keys."""
    if not cache.store(folder, stack + ending, {"schema": SCHEMA, **body}, keep):
        raise cache.unwritable()
    for alias in aliases(stack)[1:]:
        cache.remove(folder, alias + ending)


def _remove(folder: str, name: str) -> None:
    cache.remove(folder, name)
    if left := cache.files(folder, name):
        raise XcompatError(f"Cannot remove {left[0]}. Check its permissions, or delete it yourself.")


def _remove_all(folder: str) -> int:
    files = cache.files(folder)
    for file in files:
        _remove(folder, file.name)
    return len(files)


def _load(folder: str, keys: Sequence[str], part: str, kind: type[Record]) -> list[Record]:
    """Of namesakes, the one under the earliest key counts. A file that cannot be used is left as it is."""
    found: dict[str, Record] = {}
    for key, file in [(each, file) for each in keys for file in cache.files(folder, each)]:
        body = cache.load(folder, file.name)
        try:
            if not isinstance(body, dict) or body.get("schema") != SCHEMA:
                raise ValueError("it is damaged, or from a newer xcompat")
            _check(record := from_json(kind, body.get(part)))
            found.setdefault(file.name.removeprefix(key), record)
        except ValueError as problem:
            if file.exists():  # Another process may just have forgotten it.
                again = "tune" if folder == _TUNED else "check"
                cache.say_once(
                    f"not using {file}: {shorten(str(problem), 200)}. Delete it, and run `xcompat {again}` again."
                )
    return list(found.values())


def check_subject(subject: Result | Decision) -> None:
    """Raises ValueError for an op, dtype or device from a file that this xcompat does not know."""
    is_learned = (
        isinstance(subject, Decision) and subject.source == "learned" and subject.dtype.isidentifier()
    )
    if not (is_op(subject.op) if is_learned else subject.op in OPS and subject.dtype in DTYPES):
        what = shorten(f"{subject.op} in {subject.dtype}", 60)
        raise ValueError(f"this xcompat does not know {what}, and may need an update")
    if not re.fullmatch(r"cpu|cuda:\d{1,3}", subject.device):
        raise ValueError(f"{shorten(subject.device, 40)!r} is not a device")


def _check(record: LearnedRule | CheckFinding | tuple[Decision, ...]) -> None:
    if not isinstance(record, tuple) and not is_op(record.call.op):
        raise ValueError(f"{record.call.op!r} is not an op")
    for each in record if isinstance(record, tuple) else getattr(record, "decisions", ()):
        check_subject(each)
        if not each.routes or not all(is_route(each.op, route) for route in each.routes):
            raise ValueError(f"{list(each.routes)} are not routes of {each.op}")
        if each.exempt and not all(re.fullmatch(r"-[1-9][0-9]*", axis) for axis in each.exempt.sides):
            raise ValueError(f"{list(each.exempt.sides)} are not dimensions")


def learned(stack: str = "") -> list[LearnedRule]:
    """Of one stack, or of all."""
    return _load(_LEARNED, aliases(stack) if stack else [""], "rule", LearnedRule)


def add_learned(rule: LearnedRule) -> None:
    _store(_LEARNED, rule.stack, f"-{rule.id}.json", {"rule": to_json(rule)})


def remove_learned(rule: LearnedRule) -> None:
    _remove(_LEARNED, f"{rule.stack}-{rule.id}.json")


def findings(stack: str) -> tuple[CheckFinding, ...]:
    """What `check` found on this stack."""
    return tuple(_load(_FINDINGS, aliases(stack), "finding", CheckFinding))


def add_finding(stack: str, finding: CheckFinding) -> None:
    """It takes the place of an earlier one of its kind in the same op."""
    name = hashlib.sha256(repr((finding.kind, finding.op)).encode()).hexdigest()[:8]
    with contextlib.suppress(XcompatError):
        _store(_FINDINGS, stack, f"-{name}.json", {"finding": to_json(finding)}, _KEPT_FINDINGS)


def forget_findings() -> int:
    """Remove those of every stack, and say how many there were."""
    return _remove_all(_FINDINGS)


def tuned(stack: str) -> tuple[Decision, ...]:
    return next(iter(_load(_TUNED, aliases(stack), "decisions", tuple[Decision, ...])), ())


def set_tuned(stack: str, decisions: Sequence[Decision]) -> None:
    _store(_TUNED, stack, ".json", {"decisions": to_json(decisions)})


def forget_tuned() -> int:
    """Remove the tuned choices of every stack, and say how many there were."""
    count = sum(map(len, _load(_TUNED, [""], "decisions", tuple[Decision, ...])))
    _remove_all(_TUNED)
    return count


def decisions_for(stack: str, with_tuned: bool = True) -> tuple[Decision, ...]:
    """What a second fault has shown of a route outranks the calls that an earlier lesson spared."""
    every = [each for rule in learned(stack) for each in rule.decisions]
    whole = {(each.device, each.op, each.dtype) for each in every if not (each.exempt or each.only)}
    kept = (each for each in every if not each.exempt or (each.device, each.op, each.dtype) not in whole)
    return (*kept, *(tuned(stack) if with_tuned else ()))
