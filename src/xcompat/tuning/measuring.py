"""Race the verified routes of each size class in the worker, within a time budget."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xcompat.calls import Call
from xcompat.detection.model import Device
from xcompat.ops import builtin_routes, family_of, route_words, routes_of
from xcompat.pipeline.probe import probe
from xcompat.policy.decide import decide
from xcompat.policy.model import Decision, Policy
from xcompat.probing.setups import Setup
from xcompat.probing.sweep import DeviceSweep
from xcompat.probing.tasks import Race, Timing, TorchWorker
from xcompat.progress import Progress
from xcompat.store import routes as stored
from xcompat.store.reports import stack_key
from xcompat.tuning import demand as demands
from xcompat.tuning.choice import winner
from xcompat.tuning.demand import Demand
from xcompat.variables import case_timeout

_ROUNDS, _NEW_SHAPES, _BURST_SECONDS = 7, 3, 0.002


@dataclass(frozen=True)
class Cost:
    route: str
    seconds: float
    """Of an average call, its share of new shapes included."""
    new_shape_seconds: float | None
    peak_bytes: int


@dataclass(frozen=True)
class Row:
    device: str
    op: str
    dtype: str
    size_class: str
    """The key that the choice is stored under."""
    before: Cost
    after: Cost
    sizes: str = ""
    """Of the call that was timed."""
    disagreeing: tuple[str, ...] = ()
    """The routes whose values are not those of the route in use. One of the two is wrong."""


@dataclass(frozen=True)
class Tuning:
    rows: tuple[Row, ...] = ()
    out_of_time: int = 0
    """Size classes that the budget did not reach."""
    unmeasured: int = 0
    """Size classes that did not fit the card, failed, or have no second route."""


def _cost(route: str, timing: Timing, novelty: float) -> Cost:
    seconds = statistics.median(timing.costs(novelty))
    return Cost(route, seconds, min(timing.new_shape, default=None), timing.peak)


def _race(worker: TorchWorker, demand: Demand, routes: Sequence[str], avoid: Sequence[str]) -> Row | None:
    call = demand.call
    race = Race(call, tuple(routes), _ROUNDS, _NEW_SHAPES, _BURST_SECONDS, tuple(avoid))
    reply = worker.run(race, 4 * worker.timeout)
    timings = reply.times
    if len(timings) < 2 or reply.current is None or reply.current not in timings:
        return None
    before, after = reply.current, winner(timings, reply.current, demand.novelty)
    old, new = (_cost(route, timings[route], demand.novelty) for route in (before, after))
    disagreeing = tuple(route for route, timing in timings.items() if not timing.agrees)
    return Row(call.device, call.op, call.dtype, call.size_class(), old, new, call.sizes(), disagreeing)


def _measure(worker: TorchWorker, demand: Demand, routes: Sequence[str], avoid: Sequence[str]) -> Row | None:
    """A burst of other work can last a whole race, so a new route must also win a second one."""
    row = _race(worker, demand, routes, avoid)
    if row is None or row.after.route == row.before.route:
        return row
    second = _race(worker, demand, (row.before.route, row.after.route), avoid)
    return second and replace(second, disagreeing=row.disagreeing)


def _compiled_routes(
    worker: TorchWorker, device: Device, call: Call, tried: dict[tuple[str, ...], str]
) -> tuple[str, ...]:
    """Those that work. The probe leaves them out where a better route does, so they may be tested only now."""
    subjects = [
        (call.device, call.op, call.dtype, each.name)
        for each in routes_of(call.op, device.runtime)
        if each.compiles
    ]
    for subject in subjects:
        if subject not in tried:
            tried[subject] = DeviceSweep(worker, device, [call.op]).only(*subject[1:]).status
    return tuple(subject[-1] for subject in subjects if tried[subject] == "ok")


def _switched_off(op: str, policy: Policy, flags_off: Sequence[str]) -> list[str]:
    return [route.name for route in routes_of(op, policy.runtime) if route.flag in flags_off]


def _decision(row: Row, policy: Policy, flags_off: Sequence[str]) -> Decision:
    chosen, verified = row.after.route, policy.verified[row.device][f"{row.op} {row.dtype}"]
    spared = (chosen, *_switched_off(row.op, policy, flags_off))
    avoid = tuple(route for route in builtin_routes(row.op, policy.runtime) if route not in spared)
    gain = row.before.seconds / row.after.seconds
    new, old = (route_words(row.op, route) for route in (chosen, row.before.route))
    reason = f"{new} is {gain:.1f} times as fast as {old} for calls like {row.sizes}"
    routes = tuple(dict.fromkeys((chosen, row.before.route, *verified)))
    return Decision(row.device, row.op, row.dtype, avoid, routes, reason, "tuned", row.size_class)


def _store(rows: Sequence[Row], policy: Policy, flags_off: Sequence[str]) -> None:
    """Size classes that were not measured this time keep their earlier choice."""
    stack, measured = stack_key(), {(row.device, row.op, row.dtype, row.size_class) for row in rows}
    kept = [old for old in stored.tuned(stack) if (old.device, old.op, old.dtype, old.only) not in measured]
    won = [_decision(row, policy, flags_off) for row in rows if row.after.route != row.before.route]
    stored.set_tuned(stack, kept + won)


def _avoided(policy: Policy, call: Call) -> tuple[str, ...]:
    kinds = (None, *family_of(call.op).traits(call))
    own = (
        each
        for each in policy.decisions
        if (each.device, each.op, each.dtype) == (call.device, call.op, call.dtype)
    )
    return tuple(route for each in own if each.only in kinds for route in each.avoid)


def tune(
    budget: float,
    device: str | None,
    wanted: tuple[Demand, ...] | None = None,
    flags_off: tuple[str, ...] = (),
    *,
    progress: Progress,
) -> Tuning:
    """Without `wanted`, tune for the usual apps. What was measured is stored even if this is interrupted.

    The routes that the app has switched off with `flags_off` do not race, and are left to its switches.
    """
    report = probe(device, progress=progress)
    policy = decide(report)
    devices = {each.id: each for each in (report.repaired or report.environment).devices}
    queue = [each for name in policy.verified for each in demands.usual(name)] if wanted is None else wanted
    rows: list[Row] = []
    setup = report.setup.plus(Setup(flags=dict.fromkeys(flags_off, False)))
    tried: dict[tuple[str, ...], str] = {result.subject: result.status for result in report.final_results}
    with TorchWorker(setup, case_timeout(), progress.compiling, threads=None) as worker:
        worker.hello()
        deadline, reached = time.monotonic() + budget, 0
        try:
            while reached < len(queue) and time.monotonic() < deadline:
                call = queue[reached].call
                progress.step(f"Timing {call.op} in {call.dtype}", reached, len(queue))
                routes = policy.verified.get(call.device, {}).get(f"{call.op} {call.dtype}", ())
                started = time.monotonic()
                routes += _compiled_routes(worker, devices[call.device], call, tried) if routes else ()
                deadline += time.monotonic() - started  # The budget is for timing, not for compiling.
                off = _switched_off(call.op, policy, flags_off)
                routes = tuple(each for each in dict.fromkeys(routes) if each not in off)
                if len(routes) > 1:
                    worker.use(devices[call.device])
                    avoid = _avoided(policy, call)
                    routes = tuple(route for route in routes if route not in avoid)
                    rows += filter(None, [_measure(worker, queue[reached], routes, avoid)])
                reached += 1
        finally:
            _store(rows, policy, flags_off)
    return Tuning(tuple(rows), len(queue) - reached, reached - len(rows))
