"""Time some routes against each other on one call. They take turns, so a busy GPU slows all alike."""

from __future__ import annotations

import itertools
import time
from typing import Any

import torch

from xcompat.calls import Call
from xcompat.children.inside import Message
from xcompat.probing.cases.building import in_new_shape
from xcompat.records import from_json
from xcompat.worker.trial import Trial
from xcompat.worker.verdicts import verdict_on

_LONGEST_BURST = 20
_unseen = itertools.count(1)


def _seconds(trial: Trial, route: str, args: Any, taken: str, calls: int = 1) -> float:
    trial.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        trial.run(route, args, taken)
    trial.synchronize()
    return (time.perf_counter() - started) / calls


def _peak_bytes(trial: Trial, route: str, args: Any, taken: str) -> int:
    """Also warms the route up."""
    if trial.call.device == "cpu":
        trial.run(route, args, taken)
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trial.run(route, args, taken)
    return torch.cuda.max_memory_allocated() - before


def _race(call: Call, routes: list[str] | None, rounds: int, new_shapes: int, burst: float) -> Message:
    trial = Trial(call)
    args = trial.args
    taken = trial.operation.taken(args)
    times: dict[str, Message] = {}
    for route in [taken] if routes is None else routes:
        if route == taken or trial.operation.accepts(route, args):
            try:
                _peak_bytes(trial, route, args, taken)
                times[route] = {"peak": _peak_bytes(trial, route, args, taken), "steady": [], "new_shape": []}
            except RuntimeError as error:
                if verdict_on(error, call.device).get("dead"):
                    raise
    calls = {route: int(burst / _seconds(trial, route, args, taken)) if burst else 1 for route in times}
    for _, route in itertools.product(range(rounds), times):
        count = min(max(calls[route], 1), _LONGEST_BURST)
        times[route]["steady"].append(_seconds(trial, route, args, taken, count))
    for _ in range(new_shapes):
        del trial, args
        trial = Trial(in_new_shape(call, next(_unseen)))
        args = trial.args
        for route in times:
            times[route]["new_shape"].append(_seconds(trial, route, args, trial.operation.taken(args)))
    return {"status": "ok", "taken": taken, "times": times}


def run(
    call: Message, routes: list[str] | None, rounds: int, new_shapes: int = 0, burst: float = 0
) -> Message:
    """Without `routes`, time the one that torch takes. `burst` is the seconds of calls to queue per reading."""
    try:
        return _race(from_json(Call, call), routes, rounds, new_shapes, burst)
    except Exception as error:
        return verdict_on(error, call["device"])
