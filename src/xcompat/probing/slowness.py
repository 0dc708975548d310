"""Routes that are right but ruinous: ten times slower or hungrier than another that works."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from xcompat.calls import Call
from xcompat.detection.model import Device
from xcompat.ops import OPS, cases_for, family_of, route_words
from xcompat.probing.results import Measure, Reading, Result
from xcompat.probing.tasks import CaseReply, Race, RaceReply, Timing, TorchWorker

Key = tuple[str, str, str]
"""op, dtype, route"""

_RATIO = 10
_ROUNDS, _NEW_SHAPES = 5, 3
_CALM_RACES, _MOST_RACES = 2, 6
_FLOORS_WHEN_BUSY = 3
_ON_MIOPEN = ("rocm", "zluda")
_SEARCH_SECONDS = 0.5
"""What a new shape may cost MIOpen at a real size, beyond what it costs at a tiny one."""
_SHAPES_TO_DRAW_FROM = 48
MEASURE_WORDS = {"steady": "a call", "new_shape": "each new shape", "peak": "a call"}


def is_timed(op: str) -> bool:
    return OPS[op].planning_seconds is not None


def _floors(op: str, runtime: str) -> dict[Measure, float]:
    """Below these, a ratio is noise or the usual price of a library. docs/probe.md gives the reasons."""
    return {
        "steady": 0.01 if runtime == "cpu" else 0.002,
        "new_shape": 5.0 if runtime in _ON_MIOPEN else OPS[op].planning_seconds or 0,
        "peak": 256 << 20,
    }


def ruinous(
    times: Mapping[str, Timing],
    floors: Mapping[Measure, float],
    op: str,
    of_the_best: Callable[[Sequence[float]], float] = min,
) -> dict[str, tuple[str, Reading]]:
    """For each route that loses a race by the ratio, the words that say so and its reading.

    One-time compilation and other programs only ever add to a reading, so the least one counts.
    """
    losers = {}
    for measure, floor in floors.items():
        readings = {route: min(each.readings(measure)) for route, each in times.items()}
        best = min(readings, key=lambda route: readings[route])
        unit, size = ("MiB", 1 << 20) if measure == "peak" else ("ms", 1e-3)
        for route, reading in readings.items():
            if (
                reading > max(floor, _RATIO * of_the_best(times[best].readings(measure)))
                and route not in losers
            ):
                losers[route] = (
                    f"{MEASURE_WORDS[measure]} takes {reading / size:.0f} {unit}, "
                    f"against {readings[best] / size:.2g} {unit} with {route_words(op, best)}",
                    Reading(measure, reading),
                )
    return losers


class _Suspect(NamedTuple):
    call: Call
    floors: Mapping[Measure, float]


def _race(
    worker: TorchWorker, device: Device, call: Call, routes: tuple[str, ...], rounds: int, new_shapes: int
) -> RaceReply:
    """MIOpen stores each search on disk, so the shapes of an earlier probe would not be new to it."""
    skipped = random.Random().randrange(_SHAPES_TO_DRAW_FROM) if device.runtime in _ON_MIOPEN else 0
    return worker.run(Race(call, routes, rounds, new_shapes, shapes_skipped=skipped), worker.timeout * 4)


def _suspect(worker: TorchWorker, device: Device, key: Key, replies: list[CaseReply]) -> _Suspect | None:
    op, dtype, route = key
    floors = _floors(op, device.runtime)
    pairs = zip(cases_for(op, dtype, device.id or "cpu", device.name).values(), replies, strict=False)
    own = [(call, reply) for call, reply in pairs if reply.status == "ok" and reply.taken == route]
    if not own:
        return None
    small, first_reply = own[0]
    if (
        min(reply.seconds for _, reply in own) > floors["steady"]
        or min(reply.first_seconds for _, reply in own) > floors["new_shape"]
    ):
        return _Suspect(small, floors)
    large = family_of(op).timed_case(op, dtype)
    if large is None or device.runtime == "cpu" or replies[0] is not first_reply:
        return None
    large, searches = replace(large, device=device.id or "cpu"), device.runtime in _ON_MIOPEN
    alone = _race(worker, device, large, (), 2, int(searches)).times.get(route)
    if alone is None:
        return None
    if searches and min(alone.readings("new_shape")) > _SEARCH_SECONDS:
        # Compiling costs the same at any size, but a search runs each kernel, so it grows with the tensor.
        compiling = _race(worker, device, small, (), 0, 1).times.get(route, Timing()).readings("new_shape")
        floors["new_shape"] = min(floors["new_shape"], min(compiling) + _SEARCH_SECONDS)
    is_suspect = any(min(alone.readings(each)) > floors[each] for each in floors)
    return _Suspect(large, floors) if is_suspect else None


def _joined(one: Timing, other: Timing) -> Timing:
    return Timing(one.steady + other.steady, min(one.peak, other.peak), (), one.new_shape + other.new_shape)


def _losers(
    worker: TorchWorker, device: Device, suspect: _Suspect, routes: tuple[str, ...]
) -> dict[str, tuple[str, Reading]]:
    """A race is calm if the verdict stands even against the winner's worst reading. Others are repeated."""
    call, floors = suspect
    records: dict[str, Timing] = {}
    calm = 0
    for _ in range(_MOST_RACES):
        reply = _race(worker, device, call, routes, _ROUNDS, _NEW_SHAPES)
        times, taken = reply.times, reply.taken
        if not times:
            return {}
        records = {route: _joined(each, records.get(route, each)) for route, each in times.items()}
        losers = ruinous(records, floors, call.op)
        if taken not in losers:
            return {}
        calm += taken in ruinous(times, floors, call.op, max)
        if calm == _CALM_RACES:
            return losers
    losers = ruinous(records, {name: _FLOORS_WHEN_BUSY * floor for name, floor in floors.items()}, call.op)
    return losers if taken in losers else {}


def find(
    worker: TorchWorker, device: Device, results: Mapping[Key, Result], replies: Mapping[Key, list[CaseReply]]
) -> dict[Key, Result]:
    """The results to replace. Only the route that torch takes by itself is worth a race."""
    slow: dict[Key, Result] = {}
    for key, result in results.items():
        op, dtype, _ = key
        if result.status != "ok" or key in slow or not is_timed(op):
            continue
        suspect = _suspect(worker, device, key, replies.get(key, []))
        if suspect is None:
            continue
        routes = tuple(
            each.route for other, each in results.items() if other[:2] == key[:2] and each.status == "ok"
        )
        for route, (words, reading) in _losers(worker, device, suspect, routes).items():
            slow[op, dtype, route] = replace(
                results[op, dtype, route], status="slow", detail=words, reading=reading
            )
    return slow
