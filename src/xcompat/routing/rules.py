"""A policy, indexed for the router."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from xcompat.calls import Call, Exempt
from xcompat.ops import DTYPES, family_of
from xcompat.policy.model import STOCK, Decision, Policy

_STANDS_FOR = {"complex32": "float16"}
_PRECEDENCE = {"user": 0, "learned": 1, "tuned": 2, "probe": 3}


class Rule(NamedTuple):
    avoid: frozenset[str]
    routes: tuple[str, ...]
    decided: bool
    chosen: bool = False
    """A user or a measurement put `routes` in this order."""
    untuned: Rule | None = None
    """Of a tuned rule: what holds without the measurement."""

    @property
    def is_setting(self) -> bool:
        return self.chosen and self.untuned is None

    @property
    def banned(self) -> frozenset[str]:
        """Those that no call may take. A choice avoids others too, but keeps them behind it."""
        binding = self.untuned or self
        return binding.avoid.difference(binding.routes)


class Rules:
    def __init__(self, policy: Policy) -> None:
        self.runtime, self._verified = policy.runtime, policy.verified
        self._decisions: dict[tuple[str, str, str], list[Decision]] = defaultdict(list)
        for decision in sorted(policy.decisions, key=lambda each: _PRECEDENCE[each.source]):
            self._decisions[decision.device, decision.op, decision.dtype].append(decision)
        self._guards = {(guard.device, guard.id): guard.routes for guard in policy.guards}
        self.decided_ops = {decision.op for decision in policy.decisions if decision.routes}
        self.guard_ids = {guard.id for guard in policy.guards}

    def covers(self, device: str) -> bool:
        return device in self._verified

    def binding(self, ops: Collection[str]) -> list[Decision]:
        """The decisions on these ops that no call may slip past; a tuned one is only about speed."""
        decisions = (each for listed in self._decisions.values() for each in listed)
        return [each for each in decisions if each.op in ops and each.source != "tuned" and each.routes]

    def exempt(self, ops: Collection[str]) -> Exempt | None:
        """The narrowest of those that were learned for these ops."""
        found = (each.exempt for each in self.binding(ops))
        return min(filter(None, found), key=lambda each: each.elements, default=None)

    def guarded_routes(self, device: str, guard: str) -> tuple[str, ...]:
        return self._guards.get((device, guard), ())

    def rule(self, device: str, op: str, dtype: str, call: Call | None) -> Rule:
        probed = probed_dtype(dtype)
        decisions = self._decisions.get((device, op, probed), [])
        if probed != dtype:  # What was learned holds for its own dtype alone, and may lean on another.
            inherited = (each for each in decisions if each.source != "learned")
            decisions = [*self._decisions.get((device, op, dtype), []), *inherited]
        decisions = [each for each in decisions if not (each.exempt and call and each.exempt.covers(call))]
        if any(decision.only for decision in decisions):
            names = (None,) if call is None else (None, call.signature(), call.size_class())
            decisions = [
                decision for decision in decisions if decision.only in names or _has_trait(call, decision)
            ]
        return _combined(decisions, self._verified.get(device, {}).get(f"{op} {probed}", ()))


def probed_dtype(dtype: str) -> str:
    """float64 and the other dtypes that the probe leaves out share their libraries with float32."""
    return dtype if dtype in DTYPES else _STANDS_FOR.get(dtype, "float32")


def merged(rules: Sequence[Rule], working: Sequence[str], failing: Collection[str]) -> Rule:
    """Upholds the bans of all. The first setting among them orders the routes, or else the first fault."""
    rules = [each.untuned or each for each in rules]  # A timing holds for its own dtype alone.
    settings, faults = [each for each in rules if each.chosen], [each for each in rules if each.avoid]
    leader = (settings or faults or rules)[0]
    avoid = leader.avoid.union(*(each.banned if each.chosen else each.avoid for each in rules))
    left_out = {STOCK, *failing}.union(*(each.banned for each in rules))
    routes = tuple(route for route in dict.fromkeys((*leader.routes, *working)) if route not in left_out)
    return Rule(avoid, routes, bool(avoid), leader.chosen)


def _has_trait(call: Call | None, decision: Decision) -> bool:
    """The probe limits a decision only to a trait, which a call of unknown sizes may have."""
    return decision.source == "probe" and (call is None or decision.only in family_of(call.op).traits(call))


def _as_set(setting: Decision, faults: list[Decision]) -> Rule:
    """The user's route stands against any fault. Those behind it, for the calls that it cannot take, do not."""
    chosen = setting.routes[0]
    if chosen == STOCK:
        return Rule(frozenset(), setting.routes, False, True)
    faulty = {route for each in faults for route in each.avoid} - {chosen}
    known = dict.fromkeys(route for each in (setting, *faults) for route in each.routes)
    routes = tuple(route for route in known if route not in faulty)
    avoid = frozenset(faulty.union(setting.avoid))
    return Rule(avoid, routes, bool(avoid), True)


def _combined(decisions: list[Decision], verified: tuple[str, ...]) -> Rule:
    if not decisions:
        return Rule(frozenset(), verified, False)
    first = decisions[0]
    if first.source == "user":
        return _as_set(first, [each for each in decisions if each.source in ("learned", "probe")])
    # A tuned choice only orders the routes; a fault rules one out whatever else was decided.
    faults = [each for each in decisions if each.source != "tuned"]
    faulty = {route for each in faults for route in each.avoid}
    routes = tuple(route for route in first.routes if route not in faulty)
    if first.source != "tuned":
        return Rule(frozenset(faulty), routes, True)
    untuned = _combined(faults, verified)
    return Rule(frozenset(faulty.union(first.avoid)), routes, True, True, untuned) if routes else untuned
