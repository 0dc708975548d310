"""One probe: detect, sweep, search for repairs, call the witnesses, and check the policy."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from xcompat import detection
from xcompat.detection.loaded import app_loaded_libraries
from xcompat.detection.model import Device
from xcompat.errors import UsageError
from xcompat.ops import OPS, family_of
from xcompat.pipeline import policy_check
from xcompat.pipeline.witnesses import witnessed
from xcompat.policy.quirks import release
from xcompat.probing import census, coverage, onnx, repairs
from xcompat.probing.results import Report, Result, Sweep
from xcompat.probing.sessions import Session, reject_another_stack
from xcompat.probing.setups import Setup
from xcompat.probing.supervisor import StartFailed, Supervisor
from xcompat.probing.sweep import DeviceSweep
from xcompat.probing.tasks import Race, TorchWorker
from xcompat.process.scratch import scratch_folder
from xcompat.progress import Progress
from xcompat.store import cache, routes
from xcompat.store.reports import stack_key
from xcompat.variables import users_environment, variable

_SAVE_EVERY_SECONDS = 10.0
_ROUNDS = 5
_FIRST_TORCH_THAT_WRAPS_KERNELS = (2, 9)
ON_DEMAND_ON_THE_CPU = "XCOMPAT_TEST_ON_DEMAND"
"""For xcompat's own tests."""
_Value = TypeVar("_Value")


def _meanwhile(work: Callable[[], _Value]) -> Future[_Value]:
    """An executor would make Ctrl-C wait for the work, and refuses it once the main thread has ended."""
    future: Future[_Value] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _can_wait(session: Session) -> bool:
    """An op is tested late by intercepting it. The CPU has nothing to compile, so it is all tested at once."""
    is_worth_it = session.devices[0].runtime != "cpu" or bool(variable(ON_DEMAND_ON_THE_CPU))
    return is_worth_it and release(session.view.build.version) >= _FIRST_TORCH_THAT_WRAPS_KERNELS


def narrated(progress: Progress) -> coverage.Listener:
    return lambda result, done, total: progress.step(
        f"Testing {OPS[result.op].words} on {result.device}", done, total
    )


@contextlib.contextmanager
def session_under(
    setup: Setup, start: Callable[[Setup], TorchWorker], device: str | None, described: Sequence[Device]
) -> Iterator[Session]:
    """A repair gets a MIOpen database of its own, so that it leaves no trace in the user's."""
    with scratch_folder() as scratch:
        own = Setup({"MIOPEN_USER_DB_PATH": scratch}) if setup != Setup() else Setup()
        with start(setup.plus(own)) as worker:
            session = Session(worker, device)
            session.leave_out_unused(described)
            yield session


class ProbeRun:
    def __init__(
        self,
        device: str | None,
        full: bool,
        timeout: float,
        progress: Progress,
        save: Callable[[Report], object],
        for_an_app: bool = False,
    ) -> None:
        self._may_leave_open = for_an_app
        self._device, self._full, self._timeout = device, full, timeout
        self._progress, self._save = progress, save
        self._started = time.monotonic()
        self._described: Sequence[Device] = ()

    def run(self, earlier: Report | None, without: frozenset[str]) -> Report:
        """`earlier` is a report on the same stack, whose verdicts and trials stand."""
        self._progress.step("Starting torch")
        with self._worker(Setup()) as worker:
            session, report = self._look(worker)
            self._may_leave_open &= _can_wait(session)
            self._described = report.environment.devices
            if earlier is not None:
                report = replace(
                    report.having_found(earlier.found), trials=earlier.trials, repaired=earlier.repaired
                )
            self._save(report := self._first_sweep(session, report))
            self._save(report := self._under_earlier_repairs(report))
            databases = cache.cache_dirs()[0] / "miopen"
            report = repairs.search(report, self, users_environment(), without, databases, self._save)
            if report.repaired is None:
                return self._finish(session, report)
        with self._session(report.setup) as session:
            return self._finish(session, report)

    def _worker(self, setup: Setup) -> TorchWorker:
        return TorchWorker(setup, self._timeout, self._progress.compiling)

    def _look(self, worker: TorchWorker) -> tuple[Session, Report]:
        """Detection and the census need no torch, so they run while the worker imports it."""
        with Supervisor(census.ENTRY, self._timeout, preload=app_loaded_libraries()) as counter:
            facts, imported = _meanwhile(detection.collect), False
            try:
                libraries = worker.hello().libraries
                imported = True
                counted = _meanwhile(
                    lambda: census.take_census(counter, [] if self._device == "cpu" else libraries)
                )
                session = Session(worker, self._device)
            except StartFailed as failure:
                machine = detection.classify(facts.result(), torch_error=None if imported else failure.cause)
                raise StartFailed(failure.verdict, machine) from None
            reject_another_stack(session.view)
            worker.use(session.devices[0])
            worker.open()
            environment = detection.classify(facts.result(), session.view)
            if self._device == "cpu":
                others = tuple(device for device in environment.devices if device.id != "cpu")
                environment = replace(environment, devices=(*others, *session.devices))
            session.leave_out_unused(environment.devices)
            on_cpu = session.devices[0].runtime == "cpu"
            return session, Report(environment, (), () if on_cpu else counted.result(), finished=False)

    def _scope(self, sweep: Sweep) -> coverage.Scope | None:
        return coverage.before_an_app(sweep) if self._may_leave_open else None

    def _first_sweep(self, session: Session, report: Report) -> Report:
        """Verdicts are stored as they come, since a first run on ZLUDA may take long and be interrupted."""
        so_far, saved_at = {result.subject: result for result in report.results}, time.monotonic()
        found = coverage.as_it_stands(session, report.found)
        report = report.having_found(found)

        def keep(result: Result, done: int, total: int) -> None:
            nonlocal saved_at
            so_far[result.subject] = result
            if time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                self._save(replace(report, results=tuple(so_far.values())))
                saved_at = time.monotonic()
            narrated(self._progress)(result, done, total)

        try:
            return report.having_found(
                coverage.extended(session, found, self._scope(found), report.census, keep, self._full)
            )
        except BaseException:
            self._save(replace(report, results=tuple(so_far.values())))
            raise

    def _under_earlier_repairs(self, report: Report) -> Report:
        """With what was still to be tested under the repairs that an earlier run kept."""
        sweep = report.repaired
        if sweep is None:
            return report
        unsure = any(result.status == "inconclusive" for result in sweep.results)
        if not unsure and not self._full and (self._may_leave_open or sweep.is_complete):
            return report
        kept = [trial.id for trial in report.trials if trial.kept]
        sweep = replace(sweep, results=(*repairs.untouched(kept, report.results), *sweep.results))
        with self._session(report.setup) as session:
            sweep = coverage.extended(
                session, sweep, self._scope(sweep), (), narrated(self._progress), self._full
            )
        return replace(report, repaired=sweep)

    def _session(self, setup: Setup) -> contextlib.AbstractContextManager[Session]:
        return session_under(setup, self._worker, self._device, self._described)

    def retry(self, setup: Setup, failed: Result, before: Sweep) -> bool:
        self._progress.step("Trying a repair")
        with contextlib.suppress(StartFailed, UsageError), self._session(setup) as session:
            device = next((each for each in session.devices if each.id == failed.device), session.devices[0])
            if device.runtime != "cpu":
                return DeviceSweep(session.worker, device, [failed.op], known=before.results).mends(failed)
        return False

    def sweep(self, setup: Setup, before: Sweep, standing: tuple[Result, ...]) -> Sweep | None:
        with contextlib.suppress(StartFailed, UsageError), self._session(setup) as session:
            return coverage.repeated(session, before, standing, narrated(self._progress))
        return None

    def seconds(self, setup: Setup, healthy: Result) -> float | None:
        self._progress.step("Timing a repair")
        call = family_of(healthy.op).timed_case(healthy.op, healthy.dtype)
        with contextlib.suppress(StartFailed, UsageError), self._session(setup) as session:
            if call and (
                device := next((each for each in session.devices if each.id == healthy.device), None)
            ):
                session.worker.use(device)
                race = Race(replace(call, device=healthy.device), (), _ROUNDS)
                timing = session.worker.run(race, self._timeout * 4).times.get(healthy.route)
                return min(timing.steady) if timing else None
        return None

    def _finish(self, session: Session, report: Report) -> Report:
        report = witnessed(report, session, self._full, self._progress)
        report = onnx.with_providers(report, session.worker, session.devices[0])
        self._progress.step("Checking the routes together")
        report = policy_check.checked(report, session, routes.decisions_for(stack_key()))
        seconds = round(time.monotonic() - self._started, 2)
        return replace(report, full=self._full, finished=True, seconds=seconds)
