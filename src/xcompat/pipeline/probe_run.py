"""One whole probe: detect, sweep, search for repairs, call the witnesses, and check the policy."""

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
from xcompat.ops import OPS, QUIRKS
from xcompat.ops.family import Quirk
from xcompat.pipeline import policy_check
from xcompat.policy.quirks import concerns, deserves_a_look
from xcompat.probing import census, onnx, repairs
from xcompat.probing.results import Descriptor, Report, Result, Sweep, Witness
from xcompat.probing.sessions import Session, reject_another_stack
from xcompat.probing.setups import Setup
from xcompat.probing.supervisor import StartFailed, Supervisor
from xcompat.probing.sweep import DeviceSweep, copies_for, summarize
from xcompat.probing.tasks import AS_THE_APP, Case, TorchWorker
from xcompat.process.scratch import scratch_folder
from xcompat.progress import Progress
from xcompat.store import cache, routes
from xcompat.store.reports import stack_key
from xcompat.variables import users_environment

_SAVE_EVERY_SECONDS = 10.0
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


class ProbeRun:
    def __init__(
        self,
        device: str | None,
        full: bool,
        timeout: float,
        progress: Progress,
        save: Callable[[Report], object],
    ) -> None:
        self._device, self._full, self._timeout = device, full, timeout
        self._progress, self._save = progress, save
        self._started = time.monotonic()

    def run(self, earlier: Report | None, without: frozenset[str]) -> Report:
        """`earlier` is an unfinished report on the same stack, whose verdicts stand."""
        self._progress.step("Starting torch")
        with self._worker(Setup()) as worker:
            session, report = self._look(worker)
            report = replace(
                report, results=self._first_sweep(session, report, earlier.results if earlier else ())
            )
            self._save(report)
            trials, repaired = repairs.search(
                report.environment,
                Sweep(session.devices, report.results),
                self,
                users_environment(),
                without,
                cache.cache_dirs()[0] / "miopen",
            )
            report = replace(report, trials=trials, repaired=repaired)
            if repaired is None:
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
            on_cpu = session.devices[0].runtime == "cpu"
            return session, Report(environment, (), () if on_cpu else counted.result(), finished=False)

    def _first_sweep(self, session: Session, report: Report, known: Sequence[Result]) -> tuple[Result, ...]:
        """Verdicts are stored as they come, since a first run on ZLUDA may take long and be interrupted."""
        so_far, saved_at = {result.subject: result for result in known}, time.monotonic()

        def keep(result: Result) -> None:
            nonlocal saved_at
            so_far[result.subject] = result
            if time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                self._save(replace(report, results=tuple(so_far.values())))
                saved_at = time.monotonic()

        try:
            return self._sweep(session, report.census, known, keep).results
        except BaseException:
            self._save(replace(report, results=tuple(so_far.values())))
            raise

    def _sweep(
        self,
        session: Session,
        descriptors: Sequence[Descriptor] = (),
        known: Sequence[Result] = (),
        keep: Callable[[Result], None] = lambda result: None,
    ) -> Sweep:
        def heard(result: Result, done: int, total: int) -> None:
            keep(result)
            self._progress.step(f"Testing {OPS[result.op].words} on {result.device}", done, total)

        results: list[Result] = []
        for device, twins in session.models():
            found = DeviceSweep(
                session.worker, device, session.ops, descriptors, known, heard, self._full
            ).run()
            results += [*found, *(copy for twin in twins for copy in copies_for(found, twin))]
        return Sweep(session.devices, tuple(results))

    @contextlib.contextmanager
    def _session(self, setup: Setup) -> Iterator[Session]:
        """A trial gets a MIOpen database of its own, so that it leaves no trace in the user's."""
        with (
            scratch_folder() as scratch,
            self._worker(setup.plus(Setup({"MIOPEN_USER_DB_PATH": scratch}))) as worker,
        ):
            yield Session(worker, self._device)

    def retry(self, setup: Setup, failed: Result) -> bool:
        self._progress.step("Trying a repair")
        with contextlib.suppress(StartFailed, UsageError), self._session(setup) as session:
            device = next((each for each in session.devices if each.id == failed.device), session.devices[0])
            if device.runtime != "cpu":
                sweep = DeviceSweep(session.worker, device, [failed.op])
                return sweep.only(failed.op, failed.dtype, failed.route).status == "ok"
        return False

    def sweep(self, setup: Setup) -> Sweep | None:
        with contextlib.suppress(StartFailed, UsageError), self._session(setup) as session:
            return self._sweep(session)
        return None

    def _finish(self, session: Session, report: Report) -> Report:
        version = session.view.build.version
        witnesses = []
        for device, twins in session.models():
            for quirk in QUIRKS:
                if concerns(quirk, device) and (self._full or deserves_a_look(quirk, version, device)):
                    self._progress.step(f"Testing whether {quirk.problem}")
                    witness = _witness(session.worker, device, quirk, report.final_results)
                    witnesses += [replace(witness, device=each.id or "cpu") for each in (device, *twins)]
        report = replace(report, witnesses=tuple(witnesses))
        report = onnx.with_providers(report, session.worker, session.devices[0])
        self._progress.step("Checking the routes together")
        report = policy_check.checked(report, session, routes.decisions_for(stack_key()))
        seconds = round(time.monotonic() - self._started, 2)
        return replace(report, full=self._full, finished=True, seconds=seconds)


def _witness(worker: TorchWorker, device: Device, quirk: Quirk, results: Sequence[Result]) -> Witness:
    """'ok' only if every call is right on every route that takes it."""
    worker.use(device)
    working = {(each.op, each.route) for each in results if each.device == device.id and each.status == "ok"}
    calls = [replace(call, device=device.id or "cpu") for call in quirk.witnesses()]
    replies = (
        ("", worker.run(Case(call, AS_THE_APP, route, runs=1), worker.timeout * 4))
        for call in calls
        for route in quirk.routes
        if (call.op, route) in working
    )
    result, _ = summarize("", "", "", "", replies)
    return Witness(quirk.id, device.id or "cpu", result.status, result.detail)
