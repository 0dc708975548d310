"""Time some routes against each other on one call. They take turns, so a busy GPU slows all alike."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from xcompat.calls import Call
from xcompat.ops import family_of, private, tolerance
from xcompat.probing.tasks import Race, RaceReply, Timing
from xcompat.probing.worker.prepared_call import PreparedCall
from xcompat.probing.worker.verdicts import difference, verdict_on

_LONGEST_BURST = 20
_HOPELESS_RATIO, _HOPELESS_SECONDS = 5, 0.02
"""In a long race, a route this far behind after one reading is not worth more."""
_unseen = itertools.count(1)


class _Track:
    def __init__(self, call: Call, lanes: bool) -> None:
        self._prepared = PreparedCall(call)
        self._args = self._prepared.args
        self.taken = self._prepared.operation.taken(self._args)
        self.has_lane = (
            lanes and self._prepared.operation.as_fast_path(self.taken, self._args, self.taken) is not None
        )
        """Whether every route is as direct as torch's own, once the router has seen the call."""

    def in_order(self, routes: Sequence[str], avoid: Sequence[str]) -> list[str]:
        """Those that can run the call, led by the one that the router takes without tuning."""
        return list(
            self._prepared.operation.candidates(self._args, self.taken, routes, avoid, rank=bool(avoid))
        )

    def _runner(self, route: str) -> Callable[[], object]:
        lane = self._prepared.operation.as_fast_path(route, self._args, self.taken) if self.has_lane else None
        return lane or functools.partial(self._prepared.run, route, self._args, self.taken)

    def time(self, route: str, calls: int = 1) -> tuple[float, float]:
        """The seconds of one call, and the part of them spent on the host."""
        run = self._runner(route)
        self._prepared.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            run()
        queued = time.perf_counter()
        self._prepared.synchronize()
        return (time.perf_counter() - started) / calls, (queued - started) / calls

    def warm_up(self, route: str) -> tuple[list[Any], int]:
        """The outputs, and the peak of memory beyond what was in use."""
        if self._prepared.call.device == "cpu":
            return self._prepared.run(route, self._args, self.taken), 0
        # The first call also allocates the libraries' workspaces.
        self._prepared.run(route, self._args, self.taken)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        outputs = self._prepared.run(route, self._args, self.taken)
        return outputs, torch.cuda.max_memory_allocated() - before


def _enter(track: _Track, call: Call, routes: Sequence[str]) -> dict[str, Timing]:
    """The routes that can run the call, each compared with the first."""
    times: dict[str, Timing] = {}
    standard: list[Any] = []
    for route in routes:
        try:
            outputs, peak = track.warm_up(route)
            standard = standard or [None if each is None else each.detach() for each in outputs]
            pairs = ((got, right) for got, right in zip(outputs, standard, strict=False) if right is not None)
            agrees = all(difference(got, right) <= 2 * tolerance(call) for got, right in pairs)
        except RuntimeError as error:
            if verdict_on(error, call.device, RaceReply).context_lost:
                raise
            continue
        times[route] = Timing(peak=peak, agrees=agrees, has_lane=track.has_lane)
        del outputs
    return times


def _race(task: Race) -> RaceReply:
    call, burst = task.call, task.burst
    lanes = bool(burst) and call.device != "cpu" and private.suits_fast_paths()  # Only tuning sends bursts.
    track = _Track(call, lanes)
    taken = track.taken
    entrants = track.in_order(task.routes, task.avoid)
    times = _enter(track, call, entrants)
    first = {route: track.time(route) for route in times}
    limit = max(_HOPELESS_RATIO * min(first.values(), default=(0,))[0], _HOPELESS_SECONDS)
    contenders = [route for route in times if not burst or first[route][0] <= limit]
    for route in times.keys() - contenders:
        times[route] = replace(times[route], steady=first[route][:1], host=first[route][1:])
    for _, route in itertools.product(range(task.rounds), contenders):
        steady, host = track.time(route, min(max(int(burst / first[route][0]), 1), _LONGEST_BURST))
        so_far, host = times[route], host if call.device != "cpu" else 0.0
        times[route] = replace(so_far, steady=(*so_far.steady, steady), host=(*so_far.host, host))
    for _ in range(task.new_shapes):
        del track
        track = _Track(family_of(call.op).grown(call, task.shapes_skipped + next(_unseen)), lanes)
        for route in [each for each in track.in_order(contenders, ()) if each in contenders]:
            times[route] = replace(times[route], new_shape=(*times[route].new_shape, track.time(route)[0]))
    return RaceReply(taken=taken, current=next(iter(entrants), None), times=times)


def run(task: Race) -> RaceReply:
    try:
        return _race(task)
    except Exception as error:
        return verdict_on(error, task.call.device, RaceReply)
