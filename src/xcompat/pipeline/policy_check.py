"""The probe's last step: the whole policy, installed in the worker as it will be in the app."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from xcompat.detection.model import Device
from xcompat.ops import builtin_routes, cases_for
from xcompat.policy.decide import decide
from xcompat.policy.model import Decision, Policy
from xcompat.policy.tasks import Install
from xcompat.probing.results import BROKEN, Report, Result
from xcompat.probing.sessions import Session
from xcompat.probing.sweep import summarize
from xcompat.probing.tasks import AS_THE_APP, Case, TorchWorker

Subjects = Collection[tuple[str, str, str]] | None


def rerouted(policy: Policy) -> set[tuple[str, str, str]]:
    """The subjects with a decision that some of the probe's cases meet."""
    return {
        (each.device, each.op, each.dtype)
        for each in policy.decisions
        if not each.only or each.source == "probe"
    }


def _checks(worker: TorchWorker, device: Device, policy: Policy, only: Subjects) -> Iterator[Result]:
    """With the policy installed: every case of each rerouted op, and one case of each other op.

    Each runs twice, since the second call takes the fast path.
    """
    name = device.id or "cpu"
    worker.use(device, then=[Install(policy)])
    decided, sampled = rerouted(policy), set()
    for subject, routes in policy.verified[name].items():
        op, dtype = subject.split()
        if only is not None and (name, op, dtype) not in only:
            continue
        cases = list(cases_for(op, dtype, name, device.name).items())
        if (name, op, dtype) not in decided:
            if op in sampled or set(routes).isdisjoint(builtin_routes(op, device.runtime)):
                continue
            sampled.add(op)
            cases = cases[:1]
        if routes:
            replies = ((case, worker.run(Case(call, AS_THE_APP))) for case, call in cases)
            result = summarize(op, dtype, AS_THE_APP, name, replies)[0]
            yield result
            if result.status in BROKEN and worker.open().status != "ok":
                return


def _all_checks(policy: Policy, session: Session, only: Subjects) -> tuple[Result, ...]:
    """Identical cards share their checks, as they share their verdicts."""
    found = []
    for device, twins in session.models():
        for check in _checks(session.worker, device, policy, only):
            found += [check, *(replace(check, device=twin.id or "cpu", inferred=True) for twin in twins)]
    return tuple(found)


def _blaming(report: Report, policy: Policy, failed: Sequence[Result], runtime: str) -> Report:
    """With the route that each failed check most likely took marked as faulty."""
    decided = {(each.device, each.op, each.dtype) for each in policy.decisions if not each.only}
    blamed = {}
    for check in failed:
        routes = policy.verified[check.device][f"{check.op} {check.dtype}"]
        builtin = builtin_routes(check.op, runtime)
        suspect = replace(
            check, route=next(each for each in routes if each in builtin or check.subject[:3] in decided)
        )
        blamed[suspect.subject] = suspect
    results = tuple(blamed.get(result.subject, result) for result in report.final_results)
    if report.repaired is not None:
        return replace(report, repaired=replace(report.repaired, results=results))
    return replace(report, results=results)


def checked(
    report: Report, session: Session, stored: Sequence[Decision] = (), only: Subjects = None
) -> Report:
    """A route that passed alone and fails here is flaky. It takes the blame only if the next one then passes.

    With `only`, the report's checks of all other subjects stand.
    """
    standing = tuple(each for each in report.checks if only is not None and each.subject[:3] not in only)
    report = replace(report, checks=standing)
    policy, runtime = decide(report, None, stored), session.devices[0].runtime
    checks = _all_checks(policy, session, only)
    failed = [check for check in checks if check.status in BROKEN]
    if not failed:
        return replace(report, checks=(*standing, *checks))
    again = _all_checks(decide(_blaming(report, policy, failed, runtime), None, stored), session, only)
    latest = {check.subject: check for check in again}
    mended = [each for each in failed if latest.get(each.subject, each).status == "ok"]
    latest |= {each.subject: each for each in failed if each not in mended}
    return replace(_blaming(report, policy, mended, runtime), checks=(*standing, *latest.values()))
