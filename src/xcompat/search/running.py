"""Run drawn calls on every backend, in workers, against float64."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from random import Random

from xcompat.calls import Call
from xcompat.detection.model import Device
from xcompat.errors import UsageError
from xcompat.ops import builtin_routes
from xcompat.pipeline.probe import probe
from xcompat.policy.decide import decide
from xcompat.policy.tasks import Install
from xcompat.probing.results import BROKEN
from xcompat.probing.tasks import AS_THE_APP, Case, TorchWorker
from xcompat.search import attention, others
from xcompat.search.edges import Draw
from xcompat.variables import case_timeout

_RARER = (others.grid_sample, others.batch_norm, others.rnn)
FAMILIES: dict[str, tuple[Callable[[Random], Draw], ...]] = {
    "attention": (attention.draw,),
    **{each.__name__: (each,) for each in (others.convolution, *_RARER)},
    "all": (*[attention.draw] * 8, *[others.convolution] * 5, *_RARER),
    "huge": (attention.draw_huge, others.huge_convolution, others.huge_convolution, others.huge_neighbour),
}


@dataclass(frozen=True)
class Hit:
    number: int
    """With the seed and the family, this draws the same call again."""
    backend: str
    status: str
    detail: str
    edges: tuple[str, ...]
    call: Call


@dataclass
class Tally:
    calls: int = 0
    statuses: Counter[str] = field(default_factory=Counter)
    hits: list[Hit] = field(default_factory=list)


def drawn(family: str, seed: int, number: int) -> Draw:
    random = Random(f"{seed} {number}")
    return random.choice(FAMILIES[family])(random)


def _backends(call: Call, device: Device) -> list[str]:
    # Unfused attention and torch's own recurrent layers would take minutes or terabytes on these.
    is_long = call.op == "rnn" and call.tensors["input"].shape[0] > 1000
    too_slow = "math" if call.repeats > 1 else "native" if is_long else None
    return [name for name in builtin_routes(call.op, device.runtime) if name != too_slow]


def search(
    family: str,
    seed: int,
    numbers: range,
    seconds: float | None = None,
    *,
    device: str | None = None,
    guarded: bool = True,
    jobs: int = 1,
    on_hit: Callable[[Hit], None] = lambda hit: None,
) -> Tally:
    """Each call is made as an app would make it, once with each backend as the only one allowed."""
    if family not in FAMILIES:
        raise UsageError(f"{family[:40]!r} is not a family of calls. Choose from: {', '.join(FAMILIES)}.")
    report = probe(device)
    target = next(each for each in report.environment.devices if each.id == report.results[0].device)
    opening = [Install(decide(report))] if guarded else []
    deadline = time.monotonic() + (seconds or float("inf"))
    tally, lock, stop = Tally(), threading.Lock(), threading.Event()
    upcoming = itertools.takewhile(lambda _: time.monotonic() < deadline and not stop.is_set(), numbers)

    def work() -> None:
        with TorchWorker(report.setup, 2 * case_timeout()) as worker:
            worker.use(target, opening)
            while True:
                with lock:
                    number = next(upcoming, None)
                    if number is None:
                        return
                    tally.calls += 1
                call, edges = drawn(family, seed, number)
                call = replace(call, device=target.id or "cpu")
                for backend in _backends(call, target):
                    reply = worker.run(Case(call, AS_THE_APP, within=backend, runs=1))
                    with lock:
                        tally.statuses[reply.status] += 1
                        if reply.status in BROKEN or reply.status == "inconclusive":
                            tally.hits.append(Hit(number, backend, reply.status, reply.detail, edges, call))
                            on_hit(tally.hits[-1])

    with ThreadPoolExecutor(jobs) as pool:
        try:
            for job in [pool.submit(work) for _ in range(jobs)]:
                job.result()
        finally:
            stop.set()
    return tally
