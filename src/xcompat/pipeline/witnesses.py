"""The calls that show whether a known fault is present here."""

from collections.abc import Sequence
from dataclasses import replace

from xcompat.detection.model import Device
from xcompat.ops import QUIRKS, is_dispatcher_name
from xcompat.ops.family import Quirk
from xcompat.policy.quirks import concerns, deserves_a_look
from xcompat.probing.results import Report, Result, Witness
from xcompat.probing.sessions import Session
from xcompat.probing.sweep import summarize
from xcompat.probing.tasks import AS_THE_APP, Case, TorchWorker
from xcompat.progress import Progress


def witnessed(report: Report, session: Session, full: bool, progress: Progress) -> Report:
    """With the witnesses that it lacks. One whose op is still open waits, and its guard stays on till then."""
    version, witnesses = session.view.build.version, list(report.witnesses)
    done = {(each.quirk, each.device) for each in witnesses}
    pending = set((report.repaired or report.found).open)
    for device, twins in session.models():
        for quirk in QUIRKS:
            is_due = concerns(quirk, device) and (full or deserves_a_look(quirk, version, device))
            if not is_due or (quirk.id, device.id) in done:
                continue
            if pending.isdisjoint((device.id, call.op, call.dtype) for call in quirk.witnesses()):
                progress.step(f"Testing whether {quirk.problem}")
                witness = _witness(session.worker, device, quirk, report.final_results)
                witnesses += [replace(witness, device=each.id or "cpu") for each in (device, *twins)]
    return replace(report, witnesses=tuple(witnesses))


def _witness(worker: TorchWorker, device: Device, quirk: Quirk, results: Sequence[Result]) -> Witness:
    """'ok' only if every call is right on every route that takes it."""
    worker.use(device)
    own = (each for each in results if each.device == device.id)
    working = {(each.op, each.route) for each in own if each.status == "ok" or each.only}
    calls = [replace(call, device=device.id or "cpu") for call in quirk.witnesses()]
    replies = (
        ("", worker.run(Case(call, AS_THE_APP, route, runs=1), worker.timeout * 4))
        for call in calls
        for route in quirk.routes
        if (call.op, route) in working or is_dispatcher_name(call.op)
    )
    result, _ = summarize("", "", "", "", replies)
    return Witness(quirk.id, device.id or "cpu", result.status, result.detail)
