"""Ops on their routes on one device, in an order that keeps deaths few."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from xcompat.calls import Call
from xcompat.detection.model import Device
from xcompat.ops import DTYPES, LIBRARY_ROUTES, OPS, builtin_routes, cases_for, route_words, routes_of
from xcompat.ops.family import RouteSpec
from xcompat.probing import slowness, traits
from xcompat.probing.results import BROKEN, STATUS_WORDS, Descriptor, Result, Status
from xcompat.probing.tasks import Case, CaseReply, TorchWorker

_DEATHS_WITHOUT_ANY_SUCCESS = 12
_STDERR_KEPT = 4000
_RUNS_OF_A_SUSPECT = 100
Pair = tuple[str, str]
"""op, dtype"""


class Group(NamedTuple):
    """The cases that share one verdict."""

    op: str
    dtype: str
    route: RouteSpec

    @property
    def key(self) -> tuple[str, str, str]:
        return self.op, self.dtype, self.route.name

    @property
    def pair(self) -> Pair:
        return self.op, self.dtype

    @property
    def kernel(self) -> tuple[str, str]:
        return OPS[self.op].kind, self.route.name


def _spread(group: Group) -> tuple[int, int]:
    """A kernel's first three groups differ in both op and dtype, so they speak for the rest."""
    variant = OPS[group.op].variant
    return (DTYPES.index(group.dtype) - variant) % len(DTYPES), variant


def _shared_by(group: Group, cause: Result) -> Result:
    op, dtype, route = group
    return replace(cause, op=op, route=route.name, dtype=dtype, case="", stderr="", inferred=True, only=())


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
        self._results = {result.subject[1:]: result for result in known if result.device == self._id}
        self._has_started_before = any(each.status == "ok" for each in self._results.values())
        self._planned: list[Group] = []
        self._replies: dict[tuple[str, str, str], list[CaseReply]] = {}
        self._tickets: dict[tuple[Group, str], int | None] = {}
        self._deaths: dict[tuple[str, str], list[Result]] = defaultdict(list)
        self._living: set[tuple[str, str]] = set()
        self._condemned: dict[tuple[str, str], Result] = {}
        self._hopeless: Result | None = None

    def run(self, wanted: Collection[Pair] | None = None, thorough: Collection[Pair] = ()) -> list[Result]:
        """The verdicts on `wanted`, or on everything, together with those that were known.

        Of `wanted`, only `thorough` have xcompat's own routes tested where torch's will do.
        """
        self._worker.use(self._device)
        if wanted is None:
            wanted = thorough = {group.pair for group in self._groups}
        for group in (each for each in self._groups if each.key in self._results):
            if self._results[group.key].status in ("ok", "slow"):
                self._living.add(group.kernel)
            elif self._results[group.key].status == "inconclusive" and group.pair in wanted:
                del self._results[group.key]
        chosen = [each for each in self._groups if each.pair in (wanted if each.route.builtin else thorough)]
        usual = self._planned = sorted((each for each in chosen if each.route.is_usual), key=self._order)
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
        self._settle_what_flags_govern()
        self._follow_new_faults()
        self._settle_substitutes()
        if self._hopeless is None:
            self._race(usual)
        return [self._results[group.key] for group in self._groups if group.key in self._results]

    def _of_torch(self, pair: Pair) -> list[Result | None]:
        return [self._results.get((*pair, route)) for route in builtin_routes(pair[0], self._device.runtime)]

    def open_pairs(self) -> set[Pair]:
        """Those on which too little is known to decide."""

        def is_open(results: list[Result | None]) -> bool:
            known = list(filter(None, results))
            faulty = any(each.status in BROKEN or each.is_stalled for each in known)
            return len(known) < len(results) or (
                not faulty and any(each.status == "inconclusive" for each in known)
            )

        return {pair for pair in {group.pair for group in self._groups} if is_open(self._of_torch(pair))}

    def spared_pairs(self) -> set[Pair]:
        usual = (group for group in self._groups if group.route.is_usual)
        return {group.pair for group in usual if group.key not in self._results} - self.open_pairs()

    def _torchs_will_do(self, pair: Pair) -> bool:
        """A slow route has lost its race to one that will."""
        results = self._of_torch(pair)
        if any(each and (each.status in BROKEN or each.is_stalled) for each in results):
            return False
        routes = (route for route in routes_of(pair[0], self._device.runtime) if route.builtin)
        return any(
            result and result.status != "unsupported" and not route.drawback
            for result, route in zip(results, routes, strict=True)
        )

    def _settle_substitutes(self) -> None:
        needy = {pair for pair in self.spared_pairs() if not self._torchs_will_do(pair)}
        for group in sorted(self._groups, key=self._order):
            if group.pair in needy and group.route.is_usual:
                self._settle(group)
        undecided = self.open_pairs() | self.spared_pairs()
        for group in (each for each in self._groups if each.route.compiles and each.pair not in undecided):
            if self._full or self._has_nothing_better(group):
                self._settle(group)
        for group in self._groups:
            if group.route.last_resort and group.pair not in undecided and self._lacks_a_route(*group.pair):
                self._settle(group)

    def _settle_what_flags_govern(self) -> None:
        """A flag is the remedy where nothing that it governs works, so go on until something does."""
        governed: dict[str, list[Group]] = defaultdict(list)
        for group in self._groups:
            is_fallback = group.route.name == builtin_routes(group.op, self._device.runtime)[-1]
            if group.route.flag and not is_fallback and not OPS[group.op].follows:
                governed[group.route.flag].append(group)
        for groups in governed.values():
            kinds = list(dict.fromkeys(OPS[each.op].kind for each in groups))
            groups.sort(
                key=lambda each: (OPS[each.op].is_gradient, kinds.index(each.kernel[0]), _spread(each))
            )
            for group in groups:
                known = [self._results[each.key] for each in groups if each.key in self._results]
                if {each.is_broken for each in known if each.status != "unsupported"} != {True}:
                    break
                if group.key not in self._results:
                    self._settle(group)
                    self._retest_siblings_of_faults([group])

    def _retest_siblings_of_faults(self, groups: list[Group]) -> None:
        """A kernel that fails in some ops or dtypes may be flaky, and have passed the others by luck."""
        known = {each: self._results[each.key] for each in self._groups if each.key in self._results}
        faulty = {group.kernel for group, result in known.items() if result.is_broken}
        # The ops that passed in an earlier run had no reason to be doubted then.
        news = {each.kernel for each in groups if known[each].is_broken and each.key in self._replies}
        doubted = dict.fromkeys([*groups, *(each for each in known if each.kernel in news)])
        lucky = [each for each in doubted if each.kernel in faulty and known[each].status == "ok"]
        for group in lucky:
            if group.kernel not in self._condemned:
                result = self._measure(group, _RUNS_OF_A_SUSPECT)
                if result.is_broken:
                    self._condemned[group.kernel] = result
                if result.status in BROKEN:
                    self._keep(group, result)
        for group in lucky:
            if self._results[group.key].status == "ok" and group.kernel in self._condemned:
                self._keep(group, self._infer(group) or self._results[group.key])

    def _follow_new_faults(self) -> None:
        """What an earlier run found to work may rest on a kernel that has failed since."""
        for group in self._groups:
            result = self._results.get(group.key)
            if result and result.status == "ok" and (inherited := self._inherited(group)):
                self._keep(group, inherited)

    def _race(self, groups: list[Group]) -> None:
        """A verdict from an earlier run has no replies, and may have been stored before its rivals' were."""
        pairs = {group.pair for group in groups}
        results = {
            key: replace(result, status="ok") if result.status == "slow" else result
            for key, result in self._results.items()
            if key[:2] in pairs
        }
        timings = dict(self._replies)
        for group in groups:
            is_timed = group.route.builtin and slowness.is_timed(group.op)
            if group.key not in timings and is_timed and results[group.key].status == "ok":
                first = next(iter(self._cases(*group.pair).values()))
                timings[group.key] = [self._worker.run(Case(first, group.route.name))]
        self._results |= slowness.find(self._worker, self._device, results, timings)

    def only(self, op: str, dtype: str, route: str) -> Result:
        self._worker.use(self._device)
        return self._measure(next(each for each in self._groups if each.key == (op, dtype, route)))

    def mends(self, failed: Result) -> bool:
        """Whether that route works now. A slow one is right anyway, so it races its known rivals on one case."""
        key = op, dtype, route = failed.subject[1:]
        if failed.status != "slow":
            result = self.only(*key)
            return result.status == "ok" or (failed.status == "unsupported" and bool(result.only))
        self._worker.use(self._device)
        reply = self._worker.run(Case(next(iter(self._cases(op, dtype).values())), route))
        rivals = {other: each for other, each in self._results.items() if other[:2] == (op, dtype)}
        rivals[key] = replace(failed, status="ok")
        return reply.status == "ok" and not slowness.find(self._worker, self._device, rivals, {key: [reply]})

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
            if group.key not in self._results and not self._hopeless:
                for name, call in self._cases(group.op, group.dtype).items():
                    ticket = self._tickets[group, name] = self._worker.begin(Case(call, group.route.name))
                    if ticket is None:
                        return

    def _has_nothing_better(self, group: Group) -> bool:
        routes = routes_of(group.op, self._device.runtime)
        better = (
            self._results[group.op, group.dtype, each.name] for each in routes[: routes.index(group.route)]
        )
        return all(
            result.status not in ("ok", "slow", "inconclusive") and not result.only for result in better
        )

    def _lacks_a_route(self, op: str, dtype: str) -> bool:
        results = [result for key, result in self._results.items() if key[:2] == (op, dtype)]

        def takes_every_case(result: Result) -> bool:
            replies = self._replies.get((op, dtype, result.route), [])
            return result.status == "ok" and all(reply.status == "ok" for reply in replies)

        return any(result.status in BROKEN for result in results) and not any(map(takes_every_case, results))

    def _settle(self, group: Group) -> None:
        if group.key not in self._results:
            base = (group.route.needs, group.dtype, self._library)
            for each in [each for each in self._groups if each.key == base and base not in self._results]:
                self._settle(each)
                self._retest_siblings_of_faults([each])
            self._keep(group, self._infer(group) or self._measure(group))

    def _keep(self, group: Group, result: Result) -> None:
        self._results[group.key] = result
        if result.status in ("ok", "slow"):
            self._living.add(group.kernel)
        if self._on_result:
            self._on_result(
                result, sum(each.key in self._results for each in self._planned), len(self._planned)
            )

    def _infer(self, group: Group) -> Result | None:
        cause = self._hopeless or self._condemned.get(group.kernel)
        return _shared_by(group, cause) if cause else self._inherited(group)

    def _inherited(self, group: Group) -> Result | None:
        """From the forward pass that it follows, or the op that it is built on."""
        op, dtype, route = group
        forward = self._results.get((OPS[op].follows or "", dtype, route.name))
        if forward is not None and forward.is_broken:
            return _shared_by(group, forward)
        base = self._results.get((route.needs or "", dtype, self._library))
        if base is None or base.status in ("ok", "slow"):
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
        if reply.at_start or reply.had_room:  # Once may be chance; twice is a fault.
            reply = self._worker.run(case)
        if reply.had_room:
            reply = replace(reply, status="error")
        elif reply.at_start and self._has_started_before:
            reply = replace(reply, status="inconclusive")  # It started before, so an app may be in its way.
        # A kernel that was wrong once is faulty, however the second try went.
        return case.failed(early) if early and (early.status, reply.status) == ("wrong", "ok") else reply

    def _measure(self, group: Group, runs: int = 2) -> Result:
        op, dtype, route = group
        own = route.compiles(op, dtype) if route.compiles and not OPS[op].follows else {}
        cases = self._cases(op, dtype) | {name: replace(call, device=self._id) for name, call in own.items()}
        replies = ((name, self._reply(group, name, call, runs)) for name, call in cases.items())
        result, seen = summarize(op, dtype, route.name, self._id, replies)
        if route.builtin and result.status in BROKEN:
            calls = list(self._cases(op, dtype).values())
            seen += traits.further_replies(calls, seen, (reply for _, reply in replies))
            only = traits.at_fault(calls, seen)
            # A flaky kernel would fail in one kind of call by chance.
            passed = (call for call, reply in zip(calls, seen, strict=False) if reply.status == "ok")
            if only and all(
                self._reply(group, "", call, _RUNS_OF_A_SUSPECT).status == "ok" for call in passed
            ):
                result = replace(result, only=only)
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
