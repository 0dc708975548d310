"""Every op on every route of one device, in an order that keeps deaths few."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from xcompat.calls import Call
from xcompat.detection.model import Device
from xcompat.ops import DTYPES, LIBRARY_ROUTES, OPS, cases_for, route_words, routes_of
from xcompat.ops.family import RouteSpec
from xcompat.probing import slowness
from xcompat.probing.results import BROKEN, STATUS_WORDS, Descriptor, Result, Status
from xcompat.probing.tasks import Case, CaseReply, TorchWorker

_DEATHS_WITHOUT_ANY_SUCCESS = 12
_STDERR_KEPT = 4000
_RUNS_OF_A_SUSPECT = 100


class Group(NamedTuple):
    """The cases that share one verdict."""

    op: str
    dtype: str
    route: RouteSpec

    @property
    def key(self) -> tuple[str, str, str]:
        return self.op, self.dtype, self.route.name

    @property
    def kernel(self) -> tuple[str, str]:
        return OPS[self.op].kind, self.route.name


def _spread(group: Group) -> tuple[int, int]:
    """A kernel's first three groups differ in both op and dtype, so they speak for the rest."""
    variant = OPS[group.op].variant
    return (DTYPES.index(group.dtype) - variant) % len(DTYPES), variant


def summarize(
    op: str, dtype: str, route: str, device: str, replies: Iterable[tuple[str, CaseReply]]
) -> tuple[Result, list[CaseReply]]:
    """The verdict over some cases, and their replies. It stops at the first that is not in order."""
    seen = []
    for name, reply in replies:
        seen.append(reply)
        if reply.status not in ("ok", "unsupported"):
            evidence = name, reply.detail, reply.stderr[:_STDERR_KEPT]
            return Result(op, route, dtype, reply.status, device, *evidence, reading=reply.reading), seen
    ran = [reply for reply in seen if reply.status == "ok"]
    if not ran:
        return Result(op, route, dtype, "unsupported", device, detail=seen[0].detail if seen else ""), seen
    error = float(f"{max(reply.error for reply in ran):.2g}")
    return Result(op, route, dtype, "ok", device, seconds=round(ran[0].seconds, 6), error=error), seen


class DeviceSweep:
    def __init__(
        self,
        worker: TorchWorker,
        device: Device,
        ops: Collection[str],
        census: Sequence[Descriptor] = (),
        known: Iterable[Result] = (),
        on_result: Callable[[Result, int, int], None] | None = None,
        full: bool = False,
    ) -> None:
        self._full = full
        self._worker, self._device, self._on_result = worker, device, on_result
        self._id = device.id or "cpu"
        self._library = LIBRARY_ROUTES[device.runtime]
        self._cases: Callable[[str, str], dict[str, Call]] = functools.cache(
            lambda op, dtype: cases_for(op, dtype, self._id, device.name)
        )
        self._groups = [
            Group(op, dtype, route)
            for op in OPS
            for dtype in DTYPES
            if op in ops and self._cases(op, dtype)
            for route in routes_of(op, device.runtime)
        ]
        self._fatal_descriptors = [
            each for each in census if each.status in ("crash", "hang") and each.needed_by
        ]
        self._known = {result.subject: result for result in known if result.status != "inconclusive"}
        self._results: dict[tuple[str, str, str], Result] = {}
        self._replies: dict[tuple[str, str, str], list[CaseReply]] = {}
        self._tickets: dict[tuple[Group, str], int | None] = {}
        self._deaths: dict[tuple[str, str], list[Result]] = defaultdict(list)
        self._living: set[tuple[str, str]] = set()
        self._condemned: dict[tuple[str, str], Result] = {}
        self._hopeless: Result | None = None

    def run(self) -> list[Result]:
        self._worker.use(self._device)
        usual = sorted((group for group in self._groups if group.route.is_usual), key=self._order)
        suspects = [group for group in usual if self._descriptor_for(group)]
        for group in suspects:  # They would take the work in the background down with them.
            self._settle(group)
        self._begin([group for group in usual if group.route.slow_to_start and group not in suspects])
        # Our routes build on torch's, whose verdicts must be final by then.
        for _, stage in itertools.groupby(usual, lambda group: self._order(group)[:2]):
            groups = list(stage)
            for group in groups:
                self._settle(group)
            self._retest_siblings_of_faults([group for group in groups if group.route.builtin])
        for group in self._groups:
            if group.route.compiles and (self._full or self._has_nothing_better(group)):
                self._settle(group)
        for group in self._groups:
            if group.route.last_resort and self._lacks_a_route(group.op, group.dtype):
                self._settle(group)
        if self._hopeless is None:
            self._results |= slowness.find(self._worker, self._device, self._results, self._timings(usual))
        return [self._results[group.key] for group in self._groups if group.key in self._results]

    def _retest_siblings_of_faults(self, groups: list[Group]) -> None:
        """A kernel that fails in some ops or dtypes may be flaky, and have passed the others by luck."""
        faulty = {group.kernel for group in groups if self._results[group.key].status in BROKEN}
        lucky = [each for each in groups if each.kernel in faulty and self._results[each.key].status == "ok"]
        for group in lucky:
            if group.kernel not in self._condemned:
                result = self._measure(group, _RUNS_OF_A_SUSPECT)
                if result.status in BROKEN:
                    self._condemned[group.kernel] = result
                    self._keep(group, result)
        for group in lucky:
            if self._results[group.key].status == "ok" and group.kernel in self._condemned:
                self._keep(group, self._infer(group) or self._results[group.key])

    def _timings(self, groups: list[Group]) -> dict[slowness.Key, list[CaseReply]]:
        """A verdict from an earlier run has no replies, and may have been stored before any race."""
        timings = dict(self._replies)
        for op, dtype, route in groups:
            key = op, dtype, route.name
            if (
                key not in timings
                and route.builtin
                and slowness.is_timed(op)
                and self._results[key].status == "ok"
            ):
                first = next(iter(self._cases(op, dtype).values()))
                timings[key] = [self._worker.run(Case(first, route.name))]
        return timings

    def only(self, op: str, dtype: str, route: str) -> Result:
        self._worker.use(self._device)
        known = (each for each in routes_of(op, self._device.runtime) if each.name == route)
        return self._measure(Group(op, dtype, next(known, RouteSpec(route, ""))))

    def _order(self, group: Group) -> tuple[object, ...]:
        op = OPS[group.op]
        return (
            group.route.slow_to_start and self._device.runtime == "cuda",
            not group.route.builtin,
            bool(op.follows),
            not op.underlies_others,
            _spread(group),
        )

    def _descriptor_for(self, group: Group) -> Descriptor | None:
        kind, route = group.kernel
        return next(
            (each for each in self._fatal_descriptors if route == self._library and kind in each.needed_by),
            None,
        )

    def _begin(self, groups: list[Group]) -> None:
        if self._device.runtime != "cuda":  # Translation layers have enough to do with one thread.
            return
        for group in groups:
            if (self._id, *group.key) not in self._known and not self._hopeless:
                for name, call in self._cases(group.op, group.dtype).items():
                    ticket = self._tickets[group, name] = self._worker.begin(Case(call, group.route.name))
                    if ticket is None:
                        return

    def _has_nothing_better(self, group: Group) -> bool:
        routes = routes_of(group.op, self._device.runtime)
        better = (
            self._results[group.op, group.dtype, each.name] for each in routes[: routes.index(group.route)]
        )
        return all(result.status not in ("ok", "inconclusive") for result in better)

    def _lacks_a_route(self, op: str, dtype: str) -> bool:
        results = [result for key, result in self._results.items() if key[:2] == (op, dtype)]

        def takes_every_case(result: Result) -> bool:
            replies = self._replies.get((op, dtype, result.route), [])
            return result.status == "ok" and all(reply.status == "ok" for reply in replies)

        return any(result.status in BROKEN for result in results) and not any(map(takes_every_case, results))

    def _settle(self, group: Group) -> None:
        if group.key not in self._results:
            self._keep(
                group, self._known.get((self._id, *group.key)) or self._infer(group) or self._measure(group)
            )

    def _keep(self, group: Group, result: Result) -> None:
        self._results[group.key] = result
        if result.status in ("ok", "slow"):
            self._living.add(group.kernel)
        if self._on_result:
            total = sum(each.route.is_usual for each in self._groups)
            self._on_result(result, min(len(self._results), total), total)

    def _infer(self, group: Group) -> Result | None:
        op, dtype, route = group
        forward = self._results.get((OPS[op].follows or "", dtype, route.name))
        cause = self._hopeless or self._condemned.get(group.kernel)
        if cause is None and forward is not None and forward.status in BROKEN:
            cause = forward
        if cause is not None:
            return replace(cause, op=op, route=route.name, dtype=dtype, case="", stderr="", inferred=True)
        base = self._results.get((route.needs or "", dtype, self._library))
        if base is None or base.status == "ok":
            return None
        status: Status = "inconclusive" if base.status == "inconclusive" else "unsupported"
        detail = f"needs {base.op} on {route_words(base.op, base.route)}, which {STATUS_WORDS[base.status]}"
        return Result(op, route.name, dtype, status, self._id, detail=detail, inferred=True)

    def _reply(self, group: Group, name: str, call: Call, runs: int) -> CaseReply:
        early = self._worker.collect(self._tickets.pop((group, name), None))
        if isinstance(early, CaseReply) and early.status in ("ok", "unsupported"):
            return early
        case = Case(call, group.route.name, runs=runs)
        reply = self._worker.run(case)
        if reply.at_start:  # Once may be chance; twice is a start that makes no progress.
            reply = self._worker.run(case)
        # A kernel that was wrong once is faulty, however the second try went.
        return case.failed(early) if early and (early.status, reply.status) == ("wrong", "ok") else reply

    def _measure(self, group: Group, runs: int = 2) -> Result:
        op, dtype, route = group
        own = route.compiles(op, dtype) if route.compiles and not OPS[op].follows else {}
        cases = self._cases(op, dtype) | {name: replace(call, device=self._id) for name, call in own.items()}
        replies = ((name, self._reply(group, name, call, runs)) for name, call in cases.items())
        result, seen = summarize(op, dtype, route.name, self._id, replies)
        self._replies[op, dtype, route.name] = seen
        if any(reply.status == "ok" for reply in seen):
            self._living.add(group.kernel)
        if seen[-1].at_start:
            reading = result.reading if result.status == "hang" else None  # A stall here is no route's.
            detail = f"the device cannot start: {result.detail}"
            result = self._hopeless = replace(result, case="", detail=detail, reading=reading)
        elif seen[-1].ended or seen[-1].context_lost:
            self._note_death(group, result)
        return result

    def _note_death(self, group: Group, result: Result) -> None:
        deaths = self._deaths[group.kernel]
        deaths.append(result)
        descriptor = self._descriptor_for(group)
        ops = {name for name, op in OPS.items() if op.kind == group.kernel[0]}
        mildest = min(deaths, key=lambda each: each.status in BROKEN)  # A killed worker is no evidence.
        if descriptor is not None and descriptor.status == result.status:
            self._condemned |= {(kind, self._library): result for kind in descriptor.needed_by}
        elif (
            group.kernel not in self._living
            and set(DTYPES) == {each.dtype for each in deaths}
            and ops == {each.op for each in deaths}
        ):
            self._condemned[group.kernel] = mildest
        everywhere = [each for listed in self._deaths.values() for each in listed]
        if not self._living and len(everywhere) >= _DEATHS_WITHOUT_ANY_SUCCESS:
            self._hopeless = min(everywhere, key=lambda each: each.status in BROKEN)


def copies_for(results: Iterable[Result], device: Device) -> list[Result]:
    """Identical cards on one driver share their verdicts."""
    return [replace(result, device=device.id or "cpu", inferred=True, stderr="") for result in results]
