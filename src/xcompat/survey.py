"""`probe()`: the stored report, or a new one."""

from __future__ import annotations

import re
from dataclasses import replace

from xcompat.errors import UsageError
from xcompat.probing import cache
from xcompat.probing.results import Report
from xcompat.progress import Progress
from xcompat.text import say
from xcompat.variables import case_timeout


def device_id(device: object) -> str | None:
    """torch's name for a device given as text, an index or a torch.device. None and 'cuda' mean every GPU."""
    name = str(device).strip().lower()
    if device is None or name in ("cpu", "cuda"):
        return None if device is None else name
    if index := re.fullmatch(r"(?:cuda:)?(\d{1,3})", name):
        return f"cuda:{int(index[1])}"
    raise UsageError(f"{name[:40]!r} is not a device. Use cpu, cuda or cuda:N, also for AMD cards.")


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
    """
    return report_for(
        cache.stack_key(), device_id(device), full, refresh, case_timeout(timeout), progress or Progress()
    )


def report_for(
    stack: str,
    device: str | None,
    full: bool,
    refresh: bool,
    timeout: float,
    progress: Progress,
    without: frozenset[str] = frozenset(),
) -> Report:
    """`without` leaves repairs out of the search."""
    name = cache.report_name(stack, device, without)

    def stored() -> Report | None:
        if refresh:
            return None
        report = cache.load(name)
        if report is None and (device or without):  # The whole machine's report may hold the answer.
            whole = cache.load(cache.report_name(stack, None))
            probed = {result.device for result in whole.results} if whole else set()
            if whole and (device is None or probed == {device} or (device == "cuda" and "cpu" not in probed)):
                return replace(whole, finished=whole.finished and not without)
        return report

    def suffices(report: Report | None) -> bool:
        return report is not None and report.settled and (report.full or not full)

    report = stored()
    if not suffices(report):
        with cache.turn(name, lambda: progress.step("Waiting for another process's probe")):
            report = stored()
            if not suffices(report):
                from xcompat.examination import Examination

                examination = Examination(
                    device, full, timeout, progress, lambda part: cache.store(name, part)
                )
                report = examination.run(report, without)
                if not cache.store(name, report):
                    say(
                        "The result cannot be stored, so every start will probe. Set XCOMPAT_CACHE_DIR to a folder of your own."
                    )
    assert report is not None
    return report
