"""From timings to a route. A route changes only for a gain beyond the noise."""

from collections.abc import Mapping, Sequence

from xcompat.probing.tasks import Timing

_LEAST_GAIN = 0.1
_ROUTER_SECONDS = 60e-6
"""About what the router adds to a call that it takes away from torch."""
_MORE_MEMORY, _MEMORY_SLACK = 1.1, 16 << 20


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
