"""Run one call on one route a few times, and compare each result with float64."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from xcompat import failures
from xcompat.calls import Call
from xcompat.ops import private, routes_of
from xcompat.ops.launches import raise_pending_error
from xcompat.ops.route import map_tensors
from xcompat.probing.tasks import AS_THE_APP, Case, CaseReply
from xcompat.probing.worker.prepared_call import PreparedCall, Unavailable
from xcompat.probing.worker.verdicts import allowance, difference, verdict_on
from xcompat.process.server import note

_MOST_KEPT, _LARGEST_KEPT = 1024, 1 << 17
_kept: dict[tuple[str, int], PreparedCall] = {}


def _prepare(call: Call) -> PreparedCall:
    """Routes share a call's operands and reference."""
    key = repr(call), threading.get_ident()
    prepared = _kept.get(key) or PreparedCall(call)
    size = prepared.call.repeats * max((math.prod(spec.shape) for spec in call.tensors.values()), default=0)
    if size <= _LARGEST_KEPT and len(_kept) < _MOST_KEPT:
        _kept[key] = prepared
    return prepared


@contextlib.contextmanager
def _only(backend: str | None, call: Call) -> Iterator[None]:
    """Set the flags as an app does that asks for one backend."""
    routes = routes_of(call.op, "cpu" if call.device == "cpu" else "rocm" if torch.version.hip else "cuda")
    wanted = {route.flag: route.name == backend for route in routes if route.flag and backend}
    before = {name: private.get_flag(name) for name in wanted}
    try:
        for name, value in wanted.items():
            private.set_flag(name, value)
        yield
    finally:
        for name, value in before.items():
            private.set_flag(name, value)


def _judge(prepared: PreparedCall, outputs: list[list[Any]]) -> CaseReply:
    note("reference")
    try:
        expected = prepared.expected
    except Exception as error:
        return CaseReply("inconclusive", f"no float64 reference: {failures.first_line(error)}")
    gaps = [
        (difference(got, right, prepared.call.repeats), index, allowance(prepared.call, right))
        for output in outputs
        for index, (got, right) in enumerate(zip([*output, *[None] * len(expected)], expected, strict=False))
        # torch may leave a gradient of nothing but zeros undefined.
        if right is not None and not (index and got is None and not right.any())
    ]
    beyond = [(gap, index) for gap, index, allowed in gaps if gap > allowed]
    if not beyond:
        return CaseReply(error=max((gap for gap, *_ in gaps), default=0.0))
    gap, index = max(beyond)
    if math.isinf(gap):
        return CaseReply("wrong", f"result {index} is NaN, infinite or missing")
    return CaseReply("wrong", f"result {index} is off by {gap:.2g} of its largest value", error=gap)


def _examine(prepared: PreparedCall, task: Case) -> CaseReply:
    route, within = task.route, task.within
    outputs, seconds = [], []
    with _only(within, prepared.call):
        args = prepared.args
        try:
            taken = prepared.operation.taken(args)
        except RuntimeError as error:
            return CaseReply("unsupported", failures.first_line(error))
        if within not in (None, taken) or (route != AS_THE_APP and prepared.objections(route, args, taken)):
            return CaseReply("unsupported", taken=taken)
        for _ in range(task.runs):
            started = time.perf_counter()
            outputs.append(prepared.run(route, args, taken))
            prepared.synchronize()
            seconds.append(time.perf_counter() - started)
            raise_pending_error(args[0])
        if route == taken != (now := prepared.operation.taken(args)):
            return CaseReply("unsupported", "torch gave it up after a failure", taken=now)
    return replace(_judge(prepared, outputs), taken=taken, first_seconds=seconds[0], seconds=seconds[-1])


def _examine_as_check(prepared: PreparedCall, task: Case) -> CaseReply:
    from xcompat.ops.comparison import compare

    operation, before, seconds = prepared.operation, prepared.args, []
    operation.exempt, written = task.exempt, operation.written(before)
    taken = operation.taken(before)
    if prepared.objections(task.route, before, taken):
        return CaseReply("unsupported", taken=taken)
    run = operation.runner(task.route, before, taken)  # An app plans a route once, so that is not timed.
    for _ in range(task.runs):
        args = operation.make(
            [map_tensors(torch.clone, each) if at in written else each for at, each in enumerate(before)]
        )
        prepared.synchronize()
        started = time.perf_counter()
        outputs = operation.results(args, run(args))
        prepared.synchronize()
        seconds.append(time.perf_counter() - started)
        note("reference")
        found = compare(operation, before, outputs)
        note("call")
        if found.verdict == "wrong":
            return CaseReply("wrong", f"it is off by {found.error:.2g} of its largest value", taken=taken)
        del outputs
    return CaseReply(taken=taken, first_seconds=seconds[0], seconds=min(seconds), is_blank=found.is_blank)


def run(task: Case) -> CaseReply:
    try:
        is_plain = task.from_app and not any(spec.needs_grad for spec in task.call.tensors.values())
        return (_examine_as_check if is_plain else _examine)(_prepare(task.call), task)
    except Unavailable as error:
        return CaseReply("unsupported", str(error))
    except Exception as error:
        return verdict_on(error, task.call.device, CaseReply)
    finally:
        if (task.call.repeats > 1 or task.from_app) and task.call.device != "cpu":  # Others share the card.
            with contextlib.suppress(RuntimeError):
                torch.cuda.empty_cache()
