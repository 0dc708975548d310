"""Learned and tuned decisions on disk. Each belongs to one stack and lapses with it."""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xcompat.calls import Call
from xcompat.errors import XcompatError
from xcompat.ops import OPS, is_op
from xcompat.policy.model import Decision
from xcompat.probing.results import CheckFinding
from xcompat.records import SCHEMA, from_json, to_json
from xcompat.store import cache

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


def _store(folder: str, name: str, body: dict[str, object]) -> None:
    if not cache.store(folder, name, {"schema": SCHEMA, **body}):
        raise XcompatError(
            f"Cannot write to {cache.cache_dirs()[0]}. Set XCOMPAT_CACHE_DIR to a folder of your own."
        )


def _remove(folder: str, name: str) -> None:
    cache.remove(folder, name)
    if left := cache.files(folder, name):
        raise XcompatError(f"Cannot remove {left[0]}. Check its permissions, or delete it yourself.")


def _load(folder: str, name: str, key: str) -> Any:
    body = cache.load(folder, name)
    return body.get(key) if isinstance(body, dict) and body.get("schema") == SCHEMA else None


def learned(stack: str = "") -> list[LearnedRule]:
    """Of one stack, or of all."""
    rules = []
    for name in dict.fromkeys(file.name for file in cache.files(_LEARNED, stack)):
        with contextlib.suppress(ValueError):
            rules.append(from_json(LearnedRule, _load(_LEARNED, name, "rule")))
    return [rule for rule in rules if is_op(rule.decision.op)]


def add_learned(rule: LearnedRule) -> None:
    _store(_LEARNED, f"{rule.stack}-{rule.id}.json", {"rule": to_json(rule)})


def remove_learned(rule: LearnedRule) -> None:
    _remove(_LEARNED, f"{rule.stack}-{rule.id}.json")


def findings(stack: str) -> tuple[CheckFinding, ...]:
    """What `check` found on this stack."""
    found = []
    for name in dict.fromkeys(file.name for file in cache.files(_FINDINGS, stack)):
        with contextlib.suppress(ValueError):
            found.append(from_json(CheckFinding, _load(_FINDINGS, name, "finding")))
    return tuple(found)


def add_finding(stack: str, finding: CheckFinding) -> None:
    """It takes the place of an earlier one of its kind in the same op."""
    name = hashlib.sha256(repr((finding.kind, finding.op)).encode()).hexdigest()[:8]
    cache.store(
        _FINDINGS, f"{stack}-{name}.json", {"schema": SCHEMA, "finding": to_json(finding)}, _KEPT_FINDINGS
    )


def tuned(stack: str) -> tuple[Decision, ...]:
    try:
        table = from_json(tuple[Decision, ...], _load(_TUNED, f"{stack}.json", "decisions"))
    except ValueError:
        return ()
    return tuple(decision for decision in table if decision.op in OPS)


def set_tuned(stack: str, decisions: Sequence[Decision]) -> None:
    _store(_TUNED, f"{stack}.json", {"decisions": to_json(decisions)})


def forget_tuned() -> int:
    """Remove the tuned choices of every stack, and say how many there were."""
    stacks = {file.stem for file in cache.files(_TUNED)}
    count = sum(len(tuned(stack)) for stack in stacks)
    for stack in stacks:
        _remove(_TUNED, f"{stack}.json")
    return count


def decisions_for(stack: str, with_tuned: bool = True) -> tuple[Decision, ...]:
    """What a second fault has shown of a route outranks the calls that an earlier lesson spared."""
    every = [each for rule in learned(stack) for each in (rule.decision, *rule.others)]
    whole = {(each.device, each.op, each.dtype) for each in every if not (each.exempt or each.only)}
    kept = (each for each in every if not each.exempt or (each.device, each.op, each.dtype) not in whole)
    return (*kept, *(tuned(stack) if with_tuned else ()))
