"""The probe of what an app is about to use for the first time, while that call waits."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from xcompat.errors import XcompatError, warn
from xcompat.ops import OPS, builtin_routes
from xcompat.pipeline import policy_check
from xcompat.pipeline.assessment import settings_of
from xcompat.pipeline.probe import report_for, stored_report
from xcompat.pipeline.probe_run import narrated, session_under
from xcompat.pipeline.witnesses import witnessed
from xcompat.policy.decide import Subject, cautious, decide, with_advice
from xcompat.policy.model import Policy
from xcompat.probing import coverage, repairs
from xcompat.probing.results import Report, Result, Sweep
from xcompat.probing.sessions import Session
from xcompat.probing.setups import Setup
from xcompat.probing.tasks import TorchWorker
from xcompat.progress import Callback, Narrator, Progress, Relay
from xcompat.store import reports, routes
from xcompat.store.plans import Request
from xcompat.text import listing

if TYPE_CHECKING:
    from xcompat.routing.on_demand import Need

_IDLE_SECONDS = 20.0


class _IdleWorker:
    """Kept for a while, so that a model's first pass does not import torch once for each op."""

    def __init__(self, request: Request) -> None:
        self._request, self._lock, self._held = request, threading.RLock(), contextlib.ExitStack()
        self._session: Session | None = None
        self._timer: threading.Timer | None = None
        self._progress = Progress()

    def _start(self, setup: Setup, report: Report) -> Session:
        """The verdicts are stored for the stack as configure() found it, whatever the app has set since."""
        request = self._request

        def worker(setup: Setup) -> TorchWorker:
            return TorchWorker(setup, request.timeout, self._compiling, origin=request.origin)

        return self._held.enter_context(
            session_under(setup, worker, request.device, report.environment.devices)
        )

    def _compiling(self, seconds: float) -> None:
        self._progress.compiling(seconds)

    @contextlib.contextmanager
    def session(self, setup: Setup, report: Report, progress: Progress) -> Iterator[Session]:
        with self._lock, contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._progress = progress
            if self._timer is not None:
                self._timer.cancel()
            self._session = self._session or self._start(setup, report)
            yield self._session
            if sys.platform == "linux":  # Gives the card's memory back, and keeps torch imported.
                self._session.worker.restart()
            self._timer = threading.Timer(_IDLE_SECONDS, self.close)
            self._timer.daemon = True
            self._timer.start()
            on_failure.pop_all()

    def close(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self._session = None
            self._held.close()


class LateProbe:
    """One thread at a time may call `meet`."""

    def __init__(
        self, request: Request, without: frozenset[str], policy: Policy, report: Report | None
    ) -> None:
        self._request, self._without, self._policy, self.report = request, without, policy, report
        self._notices = policy.advice
        self._put_off: set[Subject] = set()
        self._workers: dict[int, _IdleWorker] = {}
        """By process, since a fork of the app must leave its parent's worker alone."""

    def close(self) -> None:
        if worker := self._workers.get(os.getpid()):
            worker.close()

    def meet(self, need: Need, is_silent: bool, callback: Callback | None) -> Policy:
        """The policy with these verdicts, or with the safest routes where there are none. It never raises."""
        names = listing(list(dict.fromkeys(OPS[op].words for _, op, _ in need.subjects)))
        narrator = Narrator(f"Testing {names} before the app goes on. Later starts reuse the results.")
        try:
            self.report = self._stored_with(need, Relay(Progress() if is_silent else narrator, callback))
            self._policy = self._decided(self.report)
        except Exception as error:
            warn(f"xcompat could not test {names}, and takes the safest route: {error}")
        narrator.finish()
        self._put_off.update(need.subjects)
        return cautious(self._policy, self._put_off)

    def _fits(self, report: Report | None) -> bool:
        """Another process may have searched for repairs since this one made its own."""
        made = [(repair.id, repair.setup) for repair in self._policy.repairs]
        return report is not None and made in (
            [],
            [(each.id, each.setup) for each in report.trials if each.kept],
        )

    def _as_this_process_has_it(self, report: Report) -> Report:
        if self._policy.repairs or report.repaired is None:
            return report
        return replace(report, trials=(), repaired=None, witnesses=(), checks=())

    def _decided(self, report: Report) -> Policy:
        settings = settings_of(self._request)
        remembered = routes.decisions_for(self._request.stack, settings.options.get("tuned", True))
        return with_advice(decide(self._as_this_process_has_it(report), settings, remembered), self._notices)

    def _stored_with(self, need: Need, progress: Progress) -> Report:
        stack, device, timeout = self._request.stack, self._request.device, self._request.timeout
        if self.report is None:  # The cache was emptied.
            self.report = report_for(stack, device, False, False, timeout, progress, self._without, True)
        name = reports.report_name(stack, device, self._without)
        with reports.probe_lock(name, lambda: progress.step("Waiting for another process's probe")):
            stored = stored_report(stack, device, timeout, self._without)
            latest = stored if stored and self._fits(stored) else self.report
            if not self._fits(latest):
                raise XcompatError("the stored results are for other repairs. Start the app again.")
            own = self._as_this_process_has_it(latest)
            grown = self._grown(own, need, progress)
            if grown is own:
                return latest
            report = grown if own is latest else latest.having_found(grown.found)
            if repairs.has_untried(report, self._request.origin.environment, self._without):
                report = replace(report, finished=False)  # Too late for this process, but not for the next.
            if stored in (None, latest):
                reports.store(name, report, timeout)
            return report

    def _grown(self, report: Report, need: Need, progress: Progress) -> Report:
        before = report.repaired or report.found
        lacking = set(before.spared if need.substitutes else before.open)
        pairs = coverage.pairs_of(lacking.intersection(need.subjects))
        if not pairs or (need.substitutes and not need.has_room):
            return report
        if not need.has_room:
            return _with(report, _put_off(before, lacking.intersection(need.subjects), self._policy.runtime))
        siblings = coverage.with_siblings(pairs, self._policy.runtime) & coverage.pairs_of(before.open)
        scope = coverage.Scope(pairs, pairs) if need.substitutes else coverage.Scope(siblings)
        progress.step("Starting torch")
        worker = self._workers.setdefault(os.getpid(), _IdleWorker(self._request))
        with worker.session(report.setup, report, progress) as session:
            census = () if report.repaired else report.census
            after = coverage.extended(session, before, scope, census, narrated(progress))
            report = witnessed(_with(report, after), session, False, progress)
            rerouted = {each.subject[:3] for each in set(after.results) - set(before.results)}
            rerouted &= policy_check.rerouted(decide(report))
            if rerouted:
                report = policy_check.checked(
                    report, session, routes.decisions_for(self._request.stack), rerouted
                )
                session.worker.restart()  # It has a policy installed now.
        return report


def _with(report: Report, sweep: Sweep) -> Report:
    return replace(report, repaired=sweep) if report.repaired else report.having_found(sweep)


def _put_off(sweep: Sweep, subjects: set[tuple[str, ...]], runtime: str) -> Sweep:
    """An inconclusive verdict makes the next start test them, before the app fills the card."""
    unsure = (
        Result(op, builtin_routes(op, runtime)[-1], dtype, "inconclusive", device, detail="the card was full")
        for device, op, dtype in sorted(subjects)
    )
    return replace(sweep, results=tuple({each.subject: each for each in (*sweep.results, *unsure)}.values()))
