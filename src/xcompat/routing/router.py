"""The kernel that stands in for one of torch's, and picks each call's route."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from xcompat import failures
from xcompat.calls import Call, Watch
from xcompat.catalog import route_words
from xcompat.errors import XcompatWarning
from xcompat.routing import private, recovery
from xcompat.routing.flags import Flags
from xcompat.routing.operation import Guard, Operation, dtype_name
from xcompat.routing.rules import Rule, Rules

_REMEMBERED_SIGNATURES = 8192


class Plan(NamedTuple):
    """All that follows from a call's metadata alone."""

    op: str
    rule: Rule
    guards: tuple[tuple[Guard, tuple[str, ...]], ...]
    """The active guards, each with the routes that need it."""
    guarded: bool
    """Whether one of them applies to the call as it came."""
    call: Call | None
    """None while torch.compile traces."""
    refused: set[str]


class Router:
    def __init__(self, operation: Operation[Any], rules: Rules, flags: Flags, watch: Watch | None) -> None:
        self.operation, self._rules, self._flags, self._watch = operation, rules, flags, watch
        self._untouched: set[Hashable] = set()
        self._plans: dict[Hashable, Plan] = {}
        self._refused: dict[tuple[str, ...], set[str]] = {}
        self._warned: set[tuple[str, str]] = set()

    def kernel(self) -> private.Kernel:
        key_of, original, untouched = self.operation.key, self.operation.original, self._untouched

        def kernel(*args: Any, **kwargs: Any) -> Any:
            try:
                key = key_of(*args, **kwargs)
                known = key in untouched
            except (TypeError, RuntimeError):  # Traced tensors have symbolic sizes and no memory.
                key, known = None, False
            if known:
                try:
                    return original(*args, **kwargs)
                except RuntimeError as error:
                    if not recovery.is_recoverable(error):
                        raise
                untouched.discard(key)
            return self.dispatch(self.operation.parse(args, kwargs), key)

        return kernel

    def dispatch(self, args: Any, key: Hashable = None) -> Any:
        operation = self.operation
        if self._flags.hold():
            args, key = operation.with_current_flags(args), None
        parts = operation.parts(args)
        keys = [None if key is None else (key, index) for index in range(len(parts))]
        seen = all(each in self._plans for each in keys)
        plans = [self._plan(part, each) for part, each in zip(parts, keys, strict=True)]
        if None in plans:
            return operation.stock(args)
        results, untouched = [], key is not None and not (self._watch and self._watch.thorough)
        for part, plan in zip(parts, plans, strict=True):
            assert plan is not None
            with self._watched(part, plan, seen):
                results.append(self._route(part, plan, frozenset()))
            untouched = untouched and not (plan.rule.decided or plan.guarded or plan.refused)
        if untouched:
            self._untouched.add(key)
        return operation.join(results)

    def _plan(self, args: Any, key: Hashable) -> Plan | None:
        """None for a call that is left to torch: an invalid one, or one on a device that was not probed."""
        if key in self._plans:
            return self._plans[key]
        operation, device = self.operation, str(args[0].device)
        try:
            if not self._rules.covers(device) or not operation.is_valid(args):
                return None
            op, dtype = operation.op(args), dtype_name(args[0].dtype)
            symbolic = not all(
                type(size) is int for each in args if torch.is_tensor(each) for size in each.shape
            )
            call = None if symbolic else operation.describe(args)
            routes = [(guard, self._rules.guarded_routes(device, guard.id)) for guard in operation.guards]
            guards = tuple(pair for pair in routes if pair[1])
            guarded = any(guard.applies(args) for guard, _ in guards)
            rule = self._rules.rule(device, op, dtype, call)
            signature = (device, op, dtype, call.signature() if call else "")
        except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError):
            return None
        if len(self._plans) + len(self._refused) > _REMEMBERED_SIGNATURES:
            for memory in (self._plans, self._untouched, self._refused):
                memory.clear()
        plan = Plan(op, rule, guards, guarded, call, self._refused.setdefault(signature, set()))
        if key is not None:
            self._plans[key] = plan
        return plan

    @contextlib.contextmanager
    def _watched(self, args: Any, plan: Plan, seen: bool) -> Iterator[None]:
        watch, call = self._watch, plan.call
        if watch is None or call is None or (seen and not watch.thorough) or private.is_traced(args[0]):
            yield
            return
        taken = self.operation.taken(args)
        watch.observer.begin(call, next(self._candidates(args, plan, taken), taken))
        try:
            yield
            if watch.thorough and args[0].is_cuda and not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(args[0].device)
        finally:
            watch.observer.end(call)

    def _candidates(self, args: Any, plan: Plan, taken: str) -> Iterator[str]:
        if taken not in plan.rule.avoid and taken not in plan.refused:
            yield taken
        for route in plan.rule.routes:
            usable = route in plan.rule.avoid if route == taken else self.operation.accepts(route, args)
            if usable and route not in plan.refused:
                yield route

    def _route(self, args: Any, plan: Plan, applied: frozenset[str]) -> Any:
        operation = self.operation
        taken = operation.taken(args)
        setbacks: dict[str, recovery.Setback] = {}
        for route in self._candidates(args, plan, taken):
            guard = next(self._guards_for(route, args, plan, applied), None)
            if guard is not None:
                if guard.remedy is None:
                    continue
                return guard.remedy(
                    args, functools.partial(self._route, plan=plan, applied=applied | {guard.id})
                )
            if route == taken and not plan.rule.decided:
                run = functools.partial(operation.stock, args)
            else:
                run = functools.partial(_without_autocast, operation.run, route, args, taken)
            within = functools.partial(
                _without_autocast, operation.run_within, route=route, args=args, taken=taken
            )
            outcome = recovery.attempt(args, run, within)
            if not isinstance(outcome, recovery.Setback):
                self._remember(plan, setbacks, route)
                return outcome
            setbacks[route] = outcome
        if setbacks:
            raise recovery.final_error(list(setbacks.values()))
        return operation.stock(args)

    def _guards_for(self, route: str, args: Any, plan: Plan, applied: frozenset[str]) -> Iterator[Guard]:
        if plan.guarded:
            for guard, routes in plan.guards:
                if route in routes and guard.id not in applied and guard.applies(args):
                    yield guard

    def _remember(self, plan: Plan, setbacks: dict[str, recovery.Setback], chosen: str) -> None:
        for route, setback in setbacks.items():
            if setback.lacks_memory:  # A full card says nothing about the kernel.
                continue
            plan.refused.add(route)
            if (plan.op, route) not in self._warned:
                self._warned.add((plan.op, route))
                warnings.warn(
                    f"{route_words(plan.op, route)} refused {plan.call.describe() if plan.call else plan.op}: "
                    f"{failures.first_line(setback.error)} Such calls now use {route_words(plan.op, chosen)}.",
                    XcompatWarning,
                    stacklevel=2,
                )


def _without_autocast(run: private.Kernel, *args: Any, **kwargs: Any) -> Any:
    """The operands are already cast, and a route picks its own precision."""
    with private.no_autocast():
        return run(*args, **kwargs)
