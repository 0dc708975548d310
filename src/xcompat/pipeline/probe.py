"""`probe()`: the stored report, or a new one."""

import platform
from dataclasses import replace

from xcompat.detection.model import Environment
from xcompat.detection.system import system_name
from xcompat.probing.results import Report
from xcompat.progress import Progress
from xcompat.store import reports
from xcompat.store.plans import device_id
from xcompat.text import say
from xcompat.variables import case_timeout, is_disabled


def probe(
    device: object = None,
    full: bool = False,
    refresh: bool = False,
    timeout: float | None = None,
    *,
    progress: Progress | None = None,
) -> Report:
    """Test every GPU, or `device`, or the CPU where there is no GPU. Nothing in this process changes.

    `full` adds the calls that are known to fault or to need much memory. `timeout` is for one case, in seconds.
    Under XCOMPAT_DISABLE nothing is tested, and the report is empty.
    """
    if is_disabled():
        return Report(Environment("cpu", system_name(), platform.python_version()), (), finished=False)
    return report_for(
        reports.stack_key(), device_id(device), full, refresh, case_timeout(timeout), progress or Progress()
    )


def stored_report(
    stack: str, device: str | None, timeout: float, without: frozenset[str] = frozenset()
) -> Report | None:
    report = reports.load(reports.report_name(stack, device, without), timeout)
    # The whole machine's report may hold the answer.
    if (device or without) and (report is None or not (without or report.settled)):
        whole = reports.load(reports.report_name(stack, None), timeout)
        probed = {result.device for result in whole.results} if whole else set()
        fits = device is None or probed == {device} or (device == "cuda" and "cpu" not in probed)
        if whole and fits and (report is None or whole.settled):
            return replace(whole, trials=(), repaired=None, finished=False) if without else whole
    return report


def report_for(
    stack: str,
    device: str | None,
    full: bool,
    refresh: bool,
    timeout: float,
    progress: Progress,
    without: frozenset[str] = frozenset(),
    for_an_app: bool = False,
) -> Report:
    """`without` leaves repairs out of the search. The report `for_an_app` may leave subjects open."""

    def is_enough(report: Report) -> bool:
        is_complete = report.found.is_complete and (report.repaired or report.found).is_complete
        return report.finished and (for_an_app or is_complete) and (report.full or not full)

    name = reports.report_name(stack, device, without)
    earlier = stored_report(stack, device, timeout, without)
    if earlier and not refresh and earlier.serves_an_app and is_enough(earlier):
        return earlier
    with reports.probe_lock(name, lambda: progress.step("Waiting for another process's probe")):
        latest = stored_report(stack, device, timeout, without)
        # Finished while we waited: it is fresh, and what it left open would stay open for us too.
        if latest and latest != earlier and is_enough(latest):
            return latest
        from xcompat.pipeline.probe_run import ProbeRun

        examination = ProbeRun(
            device, full, timeout, progress, lambda part: reports.store(name, part, timeout), for_an_app
        )
        report = examination.run(None if refresh else latest, without)
        if not reports.store(name, report, timeout):
            say(
                "The result cannot be stored, so every start will probe. "
                "Set XCOMPAT_CACHE_DIR to a folder of your own."
            )
        elif refresh:
            reports.retire_others(stack, name, report)
        return report
