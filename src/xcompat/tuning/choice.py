"""From timings to a route. A route changes only for a gain beyond the noise."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_LEAST_GAIN = 0.1
_ROUTER_SECONDS = 60e-6
"""About what the router adds to a call that it takes away from torch."""
_MORE_MEMORY, _MEMORY_SLACK = 1.1, 16 << 20


@dataclass(frozen=True)
class Timing:
    steady: tuple[float, ...]
    peak: int = 0
    host: tuple[float, ...] = ()
    """The part of each call in which Python cannot queue further work."""
    new_shape: tuple[float, ...] = ()
    agrees: bool = True
    """Whether its values match those of the route in use."""
    has_lane: bool = False
    """Whether it was timed as an app runs it, with nothing for the router to add."""

    def costs(self, novelty: float) -> list[float]:
        """The seconds of an average call, once for each reading."""
        planning = max(min(self.new_shape, default=0) - statistics.median(self.steady), 0)
        return sorted(seconds + novelty * planning for seconds in self.steady)


def _quartiles(costs: Sequence[float]) -> tuple[float, float]:
    return costs[len(costs) // 4], costs[-1 - len(costs) // 4]


def winner(timings: Mapping[str, Timing], current: str, novelty: float) -> str:
    base = timings[current]
    best, bar = current, _quartiles(base.costs(novelty))[0] * (1 - _LEAST_GAIN)
    for route, timing in timings.items():
        if route == current or not timing.agrees or timing.peak > base.peak * _MORE_MEMORY + _MEMORY_SLACK:
            continue
        # In a model that is bound by launches, time on the host is lost even when the GPU gains.
        more_host = max(min(timing.host, default=0) - min(base.host, default=0), 0)
        cost = _quartiles(timing.costs(novelty))[1] + more_host + (0 if timing.has_lane else _ROUTER_SECONDS)
        if cost < bar:
            best, bar = route, cost
    return best
