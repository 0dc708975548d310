"""The probe's last step: the whole policy, installed in the worker as it will be in the app."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from xcompat.detection.model import Device
from xcompat.ops import routes_of
from xcompat.policy.decide import decide
from xcompat.policy.model import Policy
from xcompat.policy.tasks import Install
from xcompat.probing.cases import cases_for
from xcompat.probing.results import BROKEN, Report, Result
from xcompat.probing.sessions import Session
from xcompat.probing.sweep import summarize
from xcompat.probing.tasks import AS_THE_APP, Case, TorchWorker


def _checks(worker: TorchWorker, device: Device, policy: Policy) -> Iterator[Result]:
    """With the policy installed: every case of each rerouted op, and one case of each other op."""
    name = device.id or "cpu"
    worker.use(device, then=[Install(policy)])
    decisions = {(each.op, each.dtype): each for each in policy.decisions if each.device == name}
    sampled = set()
    for subject, routes in policy.verified[name].items():
        op, dtype = subject.split()
        cases = list(cases_for(op, dtype, device).items())
        if (op, dtype) not in decisions:
            builtin = {route.name for route in routes_of(op, device.runtime) if route.builtin}
            if op in sampled or not builtin & set(routes):
                continue
            sampled.add(op)
            cases = cases[:1]
        if routes:
            replies = ((case, worker.run(Case(call, AS_THE_APP, runs=1))) for case, call in cases)
            result = summarize(op, dtype, AS_THE_APP, name, replies)[0]
            yield result
            if result.status in BROKEN and worker.open().status != "ok":
                return


def _all_checks(policy: Policy, session: Session) -> tuple[Result, ...]:
    """Identical cards share their checks, as they share their verdicts."""
    found = []
    for device, twins in session.models():
        for check in _checks(session.worker, device, policy):
            found += [check, *(replace(check, device=twin.id or "cpu", inferred=True) for twin in twins)]
    return tuple(found)


def _blaming(report: Report, policy: Policy, failed: Sequence[Result], runtime: str) -> Report:
    """With the route that each failed check most likely took marked as faulty."""
    decided = {(each.device, each.op, each.dtype) for each in policy.decisions}
    blamed = {}
    for check in failed:
        routes = policy.verified[check.device][f"{check.op} {check.dtype}"]
        builtin = {route.name for route in routes_of(check.op, runtime) if route.builtin}
        suspect = replace(
            check, route=next(each for each in routes if each in builtin or check.subject[:3] in decided)
        )
        blamed[suspect.subject] = suspect
    results = tuple(blamed.get(result.subject, result) for result in report.final_results)
    if report.repaired is not None:
        return replace(report, repaired=replace(report.repaired, results=results))
    return replace(report, results=results)


def checked(report: Report, session: Session) -> Report:
    """A route that passed alone and fails here is flaky. It takes the blame only if the next one then passes."""
    policy, runtime = decide(report), session.devices[0].runtime
    checks = _all_checks(policy, session)
    failed = [check for check in checks if check.status in BROKEN]
    if not failed:
        return replace(report, checks=checks)
    again = _all_checks(decide(_blaming(report, policy, failed, runtime)), session)
    latest = {check.subject: check for check in again}
    mended = [each for each in failed if latest.get(each.subject, each).status == "ok"]
    latest |= {each.subject: each for each in failed if each not in mended}
    return replace(_blaming(report, policy, mended, runtime), checks=tuple(latest.values()))
