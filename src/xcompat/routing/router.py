"""The kernel that stands in for one of torch's, and picks each call's route."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from xcompat import failures
from xcompat.calls import REMEMBERED_SIGNATURES, Call, Watch
from xcompat.errors import warn
from xcompat.ops import private, route_words, routes_of
from xcompat.ops.operation import Guard, Operation, Shortcut, dtype_name
from xcompat.ops.route import tensors_in
from xcompat.routing import recovery
from xcompat.routing.flags import Flags
from xcompat.routing.on_demand import GrowingRules
from xcompat.routing.rules import Rule

_Value = TypeVar("_Value")


class CallPlan(NamedTuple):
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


class Routed(NamedTuple):
    result: Any
    is_stock: bool = False
    """torch alone would have done the same."""
    route: str | None = None
    """The route, if it took the call whole and at the first try."""


class Router:
    def __init__(
        self, operation: Operation[Any], rules: GrowingRules, flags: Flags, watch: Watch | None
    ) -> None:
        self.operation, self._rules, self._flags, self._watch = operation, rules, flags, watch
        self._shortcuts: dict[Hashable, Shortcut] = {}
        self._plans: dict[Hashable, list[CallPlan]] = {}
        self._refused: dict[tuple[str, ...], set[str]] = {}
        self._warned: set[Hashable] = set()
        operation.exempt = rules.exempt(operation.ops)

    def _warn_once(self, subject: Hashable, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warn(message)

    def _report_bug(self, part: str, error: Exception) -> None:
        cause = f"{type(error).__name__}: {failures.first_line(error)}"
        self._warn_once(part, f"xcompat's {part} failed, and is skipped ({cause}). Please report this.")

    def _despite_bugs(self, part: str, work: Callable[[], _Value], otherwise: _Value) -> _Value:
        """A slip in one part must not lift the bans that the others uphold."""
        try:
            return work()
        except Exception as error:
            self._report_bug(part, error)
            return otherwise

    def _applies(self, guard: Guard, args: Any) -> bool:
        return self._despite_bugs(f"guard {guard.id}", lambda: guard.applies(args), False)

    def kernel(self) -> private.Kernel:
        key_of, switches, shortcuts = self.operation.key, self.operation.switches, self._shortcuts
        look_up = self._unless_thorough if self._watch and self._watch.thorough else shortcuts.get

        def kernel(*args: Any, **kwargs: Any) -> Any:
            try:
                key = key_of(*args, **kwargs)
                shortcut = look_up(key)
            except (TypeError, RuntimeError):  # Traced tensors have symbolic sizes and no memory.
                key = shortcut = None
            if shortcut is not None and (shortcut.is_free or shortcut.switches == switches()):
                try:
                    return shortcut.run(*args, **kwargs)
                except RuntimeError as error:
                    if not recovery.may_retry(
                        error, self.operation.lead(self.operation.parse(args, kwargs)).device
                    ):
                        raise
                shortcuts.pop(key, None)
            return self._dispatch(self.operation.parse(args, kwargs), key)

        return kernel

    def _unless_thorough(self, key: Hashable) -> Shortcut | None:
        shortcut = self._shortcuts.get(key)
        return None if self._is_thorough() else shortcut

    def _is_thorough(self) -> bool:
        return self._watch is not None and self._watch.thorough and not self._watch.is_repeating()

    def settled(self, key: Hashable) -> Shortcut | None:
        """How calls with this key are run while torch's switches stand as they do now."""
        shortcut = self._shortcuts.get(key)
        return (
            shortcut
            if shortcut and (shortcut.is_free or shortcut.switches == self.operation.switches())
            else None
        )

    def _dispatch(self, args: Any, key: Hashable) -> Any:
        operation = self.operation
        lead = operation.lead(args)
        if lead is None:  # A gradient that autograd left undefined.
            return operation.stock(args)
        if private.is_traced(lead):
            if (
                private.is_exporting()
            ):  # The program may run elsewhere. Here it meets the routes when it runs.
                return operation.stock(args)
        elif self._flags.hold():
            args, key = operation.with_current_flags(args), None
        parts = operation.parts(args)
        plans = self._plans.get(key)
        seen = plans is not None
        if plans is None:
            plans = self._plan_all(parts, key)
            if plans is None:
                return operation.stock(args)
        switches = operation.switches()
        thorough = self._is_thorough()
        route = self._route_inspected if thorough else self._route if seen else self._route_watched
        try:
            taken = operation.taken(args)
        except recovery.BUGS as error:  # With torch's choice unknown, only a verified route is safe.
            self._report_bug(f"forecast for {operation.function}", error)
            if not any(plan.rule.avoid for plan in plans):
                return operation.stock(args)
            taken = min(route for plan in plans for route in plan.rule.avoid)
        outcomes = [route(part, plan, taken) for part, plan in zip(parts, plans, strict=True)]
        if key is not None and not thorough and switches == operation.switches():
            if all(outcome.is_stock for outcome in outcomes):
                depends = any(plan.rule.decided or plan.guarded or plan.refused for plan in plans)
                depends |= self._flags.are_held
                self._shortcuts[key] = Shortcut(switches, operation.original, taken, not depends)
            elif len(outcomes) == 1 and outcomes[0].route:
                chosen = outcomes[0].route
                self._shortcuts[key] = Shortcut(switches, operation.prepared(chosen, args, taken), chosen)
        return operation.join([outcome.result for outcome in outcomes])

    def _plan_all(self, parts: list[Any], key: Hashable) -> list[CallPlan] | None:
        """None for a call that is left to torch: an invalid one, or one on a device that was not probed."""
        if len(self._plans) + len(self._refused) > REMEMBERED_SIGNATURES:
            for memory in (self._plans, self._shortcuts, self._refused):
                memory.clear()
        try:
            if not self._rules.covers(str(self.operation.lead(parts[0]).device)) or not self._is_valid(
                parts[0]
            ):
                return None
            plans = [self._plan(part) for part in parts]
        except RuntimeError:  # A nested tensor has no sizes.
            return None
        if key is not None:
            self._plans[key] = plans
        return plans

    def _is_valid(self, args: Any) -> bool:
        def check() -> bool:
            try:
                return self.operation.is_valid(args)
            except (RuntimeError, ValueError, IndexError, ZeroDivisionError):
                return False

        return self._despite_bugs(f"check of {self.operation.function}", check, True)

    def _dtypes(self, args: Any) -> list[str]:
        """Those whose rules bind the call. Our own routes run in the first."""
        dtypes = *self.operation.inner_dtypes(args), self.operation.lead(args).dtype
        return [dtype_name(each) for each in dict.fromkeys(dtypes)]

    def _plan(self, args: Any) -> CallPlan:
        operation, lead = self.operation, self.operation.lead(args)
        device, op, dtypes = str(lead.device), operation.op(args), self._dtypes(args)
        symbolic = not all(type(size) is int for each in tensors_in(args) for size in each.shape)
        call = (
            None
            if symbolic
            else self._despite_bugs(f"record of {op}", lambda: operation.describe(args), None)
        )
        rule = self._rules.rule_across(device, op, dtypes, call)
        banned = rule.banned
        routes = [(guard, self._rules.guarded_routes(device, guard.id)) for guard in operation.guards]
        guards = tuple(pair for pair in routes if not banned.issuperset(pair[1]))
        guarded = any(self._applies(guard, args) for guard, _ in guards)
        refused = self._refused.setdefault((device, op, *dtypes, call.signature() if call else ""), set())
        return CallPlan(op, rule, guards, guarded, call, refused)

    def _route_inspected(self, args: Any, plan: CallPlan, taken: str) -> Routed:
        if (
            self._watch is None
            or self._watch.inspect is None
            or plan.call is None
            or private.is_traced(self.operation.lead(args))
        ):
            return self._route_watched(args, plan, taken)
        return Routed(
            self._watch.inspect(self.operation, args, lambda: self._route_watched(args, plan, taken).result)
        )

    def _route_watched(self, args: Any, plan: CallPlan, taken: str) -> Routed:
        watch, call, lead = self._watch, plan.call, self.operation.lead(args)
        if watch is None or call is None or private.is_traced(lead):
            return self._route(args, plan, taken)
        failure: Exception | None = None
        watch.observer.begin(call, next(self._candidates(args, plan, taken), taken))
        try:
            outcome = self._route(args, plan, taken)
            if watch.thorough and lead.is_cuda and not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(lead.device)
            return outcome
        except RuntimeError as error:
            failure = error
            raise
        finally:
            watch.observer.end(call)
            self._report_fault(plan, failure)

    def _report_fault(self, plan: CallPlan, error: Exception | None) -> None:
        kind = error and failures.classify(str(error))
        # A later run gets past a refusal by itself only if the op is always intercepted.
        is_fault = kind in ("missing", "dead") or (
            kind == "refusal" and not self.operation.overloads.may_refuse
        )
        if is_fault and plan.call and self._watch and self._watch.on_fault:
            self._watch.on_fault(plan.call)

    def _candidates(self, args: Any, plan: CallPlan, taken: str) -> Iterator[str]:
        rule = plan.rule
        if rule.untuned is not None and not self._app_allows(plan.op, rule.routes[0]):
            rule = rule.untuned  # The app may have its reasons, such as a second derivative.
        rank = rule.decided and not rule.chosen
        routes = self.operation.candidates(args, taken, rule.routes, rule.avoid, rank=rank)
        return (route for route in routes if route not in plan.refused)

    def _spared(self, args: Any, plan: CallPlan, taken: str) -> Iterator[str]:
        """Our own routes, which are tested only now that torch's have all failed the call."""
        device = str(self.operation.lead(args).device)
        for route in self._rules.substitutes(device, plan.op, self._dtypes(args)[0], plan.rule):
            if route not in plan.refused and not self.operation.objections(route, args, taken):
                yield route

    def _app_allows(self, op: str, route: str) -> bool:
        """A route without a flag goes by that of the route that torch falls back on."""
        specs = routes_of(op, self._rules.runtime)
        own = next((each.flag for each in specs if each.name == route), None)
        flag = own or [each.flag for each in specs if each.builtin][-1]
        return flag is None or private.get_flag(flag)

    def _route(self, args: Any, plan: CallPlan, taken: str, applied: frozenset[str] = frozenset()) -> Routed:
        operation = self.operation
        setbacks: dict[str, recovery.Setback] = {}
        for route in itertools.chain(self._candidates(args, plan, taken), self._spared(args, plan, taken)):
            guard = self._guard_for(route, args, plan, applied) if plan.guarded else None
            if guard is not None and isinstance(guard.remedy, str):
                route = guard.remedy
            elif guard is not None:
                if not callable(guard.remedy):
                    continue
                rerun = functools.partial(self._rewritten, plan, applied | {guard.id})
                try:
                    output = guard.remedy(args, rerun)  # For the rewritten call, torch may choose otherwise.
                    return Routed(output if route == taken else operation.layout(args, taken)(output))
                except recovery.BUGS as error:
                    self._report_bug(f"guard {guard.id}", error)
                    continue
            is_stock = operation.is_stock(route, args, taken) if plan.rule.decided else route == taken
            outcome = recovery.attempt(operation, route, args, taken, is_stock)
            if not isinstance(outcome, recovery.Setback):
                self._remember(plan, setbacks, route)
                return Routed(outcome, is_stock, None if setbacks else route)
            setbacks[route] = outcome
        if setbacks:
            raise recovery.final_error(list(setbacks.values()), operation.lead(args).device)
        return Routed(operation.stock(args))

    def _rewritten(self, plan: CallPlan, applied: frozenset[str], args: Any) -> Any:
        return self._route(args, plan, self.operation.taken(args), applied).result

    def _guard_for(self, route: str, args: Any, plan: CallPlan, applied: frozenset[str]) -> Guard | None:
        waiting = (guard for guard, routes in plan.guards if route in routes and guard.id not in applied)
        return next((guard for guard in waiting if self._applies(guard, args)), None)

    def _remember(self, plan: CallPlan, setbacks: dict[str, recovery.Setback], chosen: str) -> None:
        for route, setback in setbacks.items():
            if setback.lacks_memory:  # A full card says nothing about the kernel.
                continue
            plan.refused.add(route)
            if (plan.op, route) not in self._warned:
                self._report_fault(plan, setback.error)
            call = plan.call.describe() if plan.call else plan.op
            if self.operation.above_autocast and (dtype := self.operation.autocast_dtype()):
                call += f" under autocast to {dtype_name(dtype)}"
            self._warn_once(
                (plan.op, route),
                f"{route_words(plan.op, route)} refused {call}: {failures.first_line(setback.error)} "
                f"Such calls now use {route_words(plan.op, chosen)}.",
            )
