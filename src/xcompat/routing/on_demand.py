"""Rules that grow: the first call of an untested op waits for its verdict."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from xcompat.calls import Call
from xcompat.errors import warn
from xcompat.ops import builtin_routes, plain_routes, private, routes_of
from xcompat.policy.model import STOCK, Policy
from xcompat.routing.rules import Rule, Rules, merged, probed_dtype

Subject = tuple[str, str, str]
"""device, op, dtype"""
_WORKERS_CONTEXT = 512 << 20
_SECONDS_BEFORE_ASKING_AGAIN = 300.0


class Need(NamedTuple):
    subjects: tuple[Subject, ...]
    substitutes: bool
    """torch's own routes are known, and have refused a call."""
    has_room: bool
    """Whether the card can take a worker beside the app."""


Examine = Callable[[Need], Policy]
"""Gives the policy with the verdicts that it could get."""


def _subjects(by_device: dict[str, tuple[str, ...]]) -> frozenset[Subject]:
    return frozenset(
        (device, *name.partition(" ")[::2]) for device, names in by_device.items() for name in names
    )


def _has_room(name: str) -> bool:
    from xcompat.ops.memory import card_is_full

    device = torch.device(name)
    with contextlib.suppress(RuntimeError):
        # Asking for memory could spoil a graph that is being captured; the worker will find out.
        if (
            device.type == "cuda"
            and not torch.cuda.is_current_stream_capturing()
            and card_is_full(device, _WORKERS_CONTEXT)
        ):
            torch.cuda.empty_cache()
            return not card_is_full(device, _WORKERS_CONTEXT)
    return True


class GrowingRules(Rules):
    """Without `examine` they never grow, and open subjects are left to torch."""

    def __init__(
        self,
        policy: Policy,
        examine: Examine | None = None,
        on_change: Callable[[Policy], None] = lambda policy: None,
    ) -> None:
        self._examine, self._on_change = examine, on_change
        self._locks: dict[int, threading.RLock] = {}
        """By process, since a fork may begin while another thread holds its parent's."""
        self._asked: dict[tuple[Subject, bool], float] = {}
        self._ever_spared: set[Subject] = set()
        self.adopt(policy)
        self._open = self._listed[0]

    def adopt(self, policy: Policy) -> None:
        vars(self).update(vars(Rules(policy)))  # In one step, since other threads go on reading.
        self._listed = [_subjects(each if self._examine else {}) for each in (policy.open, policy.spared)]
        self._ever_spared |= self._listed[1]
        self.open_ops = {op for _, op, _ in self._listed[0]}

    def _settle(self, subjects: Iterable[Subject], substitutes: bool = False) -> None:
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            now = time.monotonic()
            due = tuple(
                each
                for each in subjects
                if each in self._listed[substitutes] and now >= self._asked.get((each, substitutes), now)
            )
            if not due or self._examine is None:
                return
            try:
                self.adopt(policy := self._examine(Need(due, substitutes, _has_room(due[0][0]))))
                self._on_change(policy)
            except Exception as error:  # The app's call must go on.
                warn(f"xcompat could not take in the verdict on {due[0][1]}. Please report this: {error!r}")
            later = time.monotonic() + _SECONDS_BEFORE_ASKING_AGAIN
            self._asked |= {(each, substitutes): later for each in due}
            self._open = self._listed[0]  # Only now may other threads pass without waiting.

    def settle_all(self, ops: Collection[str]) -> None:
        if waiting := [subject for subject in self._open if subject[1] in ops]:
            self._settle(sorted(waiting))

    def rule(self, device: str, op: str, dtype: str, call: Call | None) -> Rule:
        if (subject := (device, op, probed_dtype(dtype))) in self._open:
            self._settle([subject])
        rule = super().rule(device, op, dtype, call)
        if rule.is_setting and not set(rule.routes[1:]) <= set(self._verified_for(subject)):
            self._settle([subject], substitutes=True)  # Only the user's own route may run untested.
            return super().rule(device, op, dtype, call)
        return rule

    def _verified_for(self, subject: Subject) -> Sequence[str]:
        device, op, dtype = subject
        return self._verified.get(device, {}).get(f"{op} {dtype}", plain_routes(op, self.runtime))

    def rule_across(self, device: str, op: str, dtypes: Sequence[str], call: Call | None) -> Rule:
        """For a call that torch may run in any of `dtypes`, and our own routes run in the first."""
        others = [self.rule(device, op, dtype, call) for dtype in dtypes[1:]]
        subject = device, op, dtypes[0]
        first = self.rule(*subject, call)
        if not any(each.avoid for each in others):
            return first
        self._settle([subject], substitutes=True)
        first = self.rule(*subject, call)  # With that verdict.
        working = self._working(subject, first, call)
        failing = set(plain_routes(op, self.runtime)).difference(working)
        return merged([first, *others], working, failing)

    def _working(self, subject: Subject, rule: Rule, call: Call | None) -> tuple[str, ...]:
        """The routes to offer in the subject's dtype when another dtype bans some of torch's."""
        device, op, _ = subject
        untested = plain_routes(op, self.runtime) if subject in self._listed[1] else ()
        working = (*rule.routes, *self._verified_for(subject), *untested)
        torchs = {STOCK, *builtin_routes(op, self.runtime)}
        if not working or not torchs.issuperset(working):
            return working
        # torch's routes work, so the probe had no reason to try the last resorts.
        last_resorts = (each.name for each in routes_of(op, self.runtime) if each.last_resort)
        widened = self.rule(device, op, "float32", call)
        may_meet_a_ban = widened.banned and torchs.issuperset(widened.routes)
        return (*working, *(each for each in last_resorts if not (each == "float32" and may_meet_a_ban)))

    def avoided(self, op: str, like: torch.Tensor) -> frozenset[str]:
        return self.rule(str(like.device), op, str(like.dtype).removeprefix("torch."), None).avoid

    def substitutes(self, device: str, op: str, dtype: str, tried: Rule) -> list[str]:
        """Our own routes that `tried` lacks because they were spared. A full card gets them untested."""
        subject = device, op, probed_dtype(dtype)
        if subject not in self._ever_spared or tried.is_setting:
            return []
        self._settle([subject], substitutes=True)
        is_untested = subject in self._listed[1]
        routes = plain_routes(op, self.runtime) if is_untested else super().rule(*subject, None).routes
        left_out = {*tried.routes, *tried.avoid, *builtin_routes(op, self.runtime)}
        return [route for route in routes if route not in left_out]


def watch_gradient(function: str, op: str, device_type: str, rules: GrowingRules) -> Callable[[], None]:
    """Test `op` when its kernel is first reached. If that is faulty, the pass in hand takes torch's formula."""
    original = private.current_kernel(function, device_type) if private.exists(function) else None
    if original is None:
        return lambda: None

    def kernel(gradient: torch.Tensor, *args: object) -> object:
        is_avoided = rules.avoided(op, gradient)
        return ((is_avoided and private.decomposition(function)) or original)(gradient, *args)

    return private.override(function, device_type, private.hidden_from_compiler(kernel))
