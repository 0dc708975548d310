"""Routes that are right but ruinous: ten times slower or hungrier than another that works."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from xcompat.calls import Call
from xcompat.detection.model import Device
from xcompat.ops import OPS, route_words
from xcompat.ops.convolution.cases import timed_case
from xcompat.probing import tasks
from xcompat.probing.cases import cases_for
from xcompat.probing.results import Result
from xcompat.probing.tasks import TorchWorker
from xcompat.process.channel import Message

Key = tuple[str, str, str]
"""op, dtype, route"""

_RATIO = 10
_ROUNDS, _NEW_SHAPES = 5, 3
_CALM_RACES, _MOST_RACES = 2, 6
_FLOORS_WHEN_BUSY = 3
_WORDS = {"steady": "a call", "new_shape": "each new shape", "peak": "a call"}


def is_timed(op: str) -> bool:
    return OPS[op].kind.startswith(("conv", "sdpa"))


def _floors(op: str, runtime: str) -> dict[str, float]:
    """Below these, a ratio is noise or the usual price of a library. docs/probe.md gives the reasons."""
    plans = 2.0 if op.startswith("sdpa") else 0.04
    return {
        "steady": 0.01 if runtime == "cpu" else 0.002,
        "new_shape": 5.0 if runtime in ("rocm", "zluda") else plans,
        "peak": 256 << 20,
    }


def _least(reading: float | list[float]) -> float:
    """One-time compilation and other programs only ever add to a reading."""
    return min(reading, default=0) if isinstance(reading, list) else reading


def _most(reading: float | list[float]) -> float:
    return max(reading, default=0) if isinstance(reading, list) else reading


def ruinous(
    times: Mapping[str, Message],
    floors: Mapping[str, float],
    op: str,
    of_the_best: Callable[[float | list[float]], float] = _least,
) -> dict[str, str]:
    """For each route that loses a race by the ratio, the words that say so."""
    losers = {}
    for measure, floor in floors.items():
        readings = {route: _least(each[measure]) for route, each in times.items()}
        best = min(readings, key=lambda route: readings[route])
        unit, size = ("MiB", 1 << 20) if measure == "peak" else ("ms", 1e-3)
        for route, reading in readings.items():
            if reading > max(floor, _RATIO * of_the_best(times[best][measure])) and route not in losers:
                losers[route] = (
                    f"{_WORDS[measure]} takes {reading / size:.0f} {unit}, "
                    f"against {readings[best] / size:.2g} {unit} with {route_words(op, best)}"
                )
    return losers


def _suspect_call(worker: TorchWorker, device: Device, key: Key, replies: list[Message]) -> Call | None:
    op, dtype, route = key
    floors = _floors(op, device.runtime)
    pairs = zip(cases_for(op, dtype, device).values(), replies, strict=False)
    own = [(call, reply) for call, reply in pairs if reply["status"] == "ok" and reply["taken"] == route]
    for measure, field in (("steady", "seconds"), ("new_shape", "first")):
        if own and min(reply[field] for _, reply in own) > floors[measure]:
            return own[0][0]
    large = timed_case(op, dtype) if device.runtime != "cpu" and own and replies[0] is own[0][1] else None
    if large is None:
        return None
    large = replace(large, device=device.id or "cpu")
    alone = worker.run(tasks.task("race", call=large, routes=None, rounds=2)).get("times", {}).get(route)
    return large if alone and any(_least(alone[measure]) > floors[measure] for measure in floors) else None


def _losers(
    worker: TorchWorker, call: Call, routes: list[str], floors: Mapping[str, float]
) -> dict[str, str]:
    """A race is calm if the verdict stands even against the winner's worst reading. Others are repeated."""
    race = tasks.task("race", call=call, routes=routes, rounds=_ROUNDS, new_shapes=_NEW_SHAPES)
    records: dict[str, Message] = {}
    calm = 0
    for _ in range(_MOST_RACES):
        reply = worker.run(race, worker.timeout * 4)
        times, taken = reply.get("times"), reply.get("taken")
        if not times:
            return {}
        records = {
            route: {
                name: min(_least(each[name]), records.get(route, {}).get(name, math.inf)) for name in floors
            }
            for route, each in times.items()
        }
        losers = ruinous(records, floors, call.op)
        if taken not in losers:
            return {}
        calm += taken in ruinous(times, floors, call.op, _most)
        if calm == _CALM_RACES:
            return losers
    losers = ruinous(records, {name: _FLOORS_WHEN_BUSY * floor for name, floor in floors.items()}, call.op)
    return losers if taken in losers else {}


def find(
    worker: TorchWorker, device: Device, results: Mapping[Key, Result], replies: Mapping[Key, list[Message]]
) -> dict[Key, Result]:
    """The results to replace. Only the route that torch takes by itself is worth a race."""
    slow: dict[Key, Result] = {}
    for key, result in results.items():
        op, dtype, _ = key
        if result.status != "ok" or key in slow or not is_timed(op):
            continue
        call = _suspect_call(worker, device, key, replies.get(key, []))
        if call is None:
            continue
        routes = [
            each.route for other, each in results.items() if other[:2] == key[:2] and each.status == "ok"
        ]
        for route, words in _losers(worker, call, routes, _floors(op, device.runtime)).items():
            slow[op, dtype, route] = replace(results[op, dtype, route], status="slow", detail=words)
    return slow
