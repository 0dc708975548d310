"""Turn a call that killed an app into a route for that call."""

import hashlib
from dataclasses import dataclass

from xcompat.calls import Call
from xcompat.errors import UsageError
from xcompat.ops import OPS, family_of, route_words, routes_of
from xcompat.pipeline.probe import probe
from xcompat.policy import settings as user_settings
from xcompat.policy.decide import decide, objection
from xcompat.policy.model import Decision
from xcompat.probing.results import BROKEN, STATUS_WORDS, Report
from xcompat.probing.tasks import Case, TorchWorker
from xcompat.progress import Narrator
from xcompat.store import routes as stored
from xcompat.store.reports import stack_key
from xcompat.store.routes import LearnedRule
from xcompat.text import listing
from xcompat.variables import case_timeout

_PATIENCE = 4
"""An app's calls are far larger than the probe's, and their float64 reference takes time."""


@dataclass(frozen=True)
class Lesson:
    rule: LearnedRule | None
    message: str
    blames_settings: bool = False


def _probed(call: Call, report: Report) -> dict[str, str]:
    subject = call.device, call.op, call.dtype
    return {each.route: each.status for each in report.final_results if each.subject[:3] == subject}


def _objection(call: Call, report: Report, statuses: dict[str, str]) -> str | None:
    """The settings outrank a learned route, so where they lead to the fault only the user can mend it."""
    try:
        policy = decide(report, user_settings.load())
    except UsageError:  # The app ran without that file too.
        return None
    for each in policy.decisions:
        if each.source == "user" and (each.device, each.op, each.dtype) == (call.device, call.op, call.dtype):
            return objection(each, statuses, policy.runtime, policy.settings_file)
    return None


def _try_routes(call: Call, report: Report, known: dict[str, str]) -> dict[str, str]:
    """The status of each of torch's own routes on this call and, if one fails, of ours until one is right."""
    devices = report.repaired.devices if report.repaired else report.environment.devices
    device = next(each for each in devices if each.id == call.device)
    with TorchWorker(report.setup, case_timeout() * _PATIENCE, threads=None) as worker:
        worker.use(device)
        routes = [
            route for route in routes_of(call.op, device.runtime) if known.get(route.name) not in BROKEN
        ]
        statuses: dict[str, str] = {}
        for route in routes:
            statuses[route.name] = worker.run(Case(call, route.name, runs=1)).status
            settled = all(each.name in statuses for each in routes if each.builtin)
            if settled and ("ok" in statuses.values() or BROKEN.isdisjoint(statuses.values())):
                break
    return statuses


def learn(call: Call) -> Lesson:
    """Make `call` again in the worker. If it fails there too, store a route that was right."""
    report = probe(
        "cpu" if call.device == "cpu" else None, progress=Narrator("Testing this machine's kernels.")
    )
    if call.op not in OPS or call.device not in {result.device for result in report.final_results}:
        return Lesson(None, f"xcompat has no routes for {call.describe()}.")
    known = _probed(call, report)
    if blame := _objection(call, report, known):
        return Lesson(None, blame, blames_settings=True)
    if (replayable := family_of(call.op).replayable(call)) is None:
        return Lesson(None, f"{call.describe()} could not be tested alone, so its route stays.")
    statuses = _try_routes(replayable, report, known)
    failing = {route: status for route, status in statuses.items() if status in BROKEN}
    working = [route for route, status in statuses.items() if status == "ok"]
    if not failing and "inconclusive" in statuses.values():
        return Lesson(None, f"{call.describe()} could not be tested alone, so its route stays.")
    if not failing:
        tried = listing([route_words(call.op, route) for route in working])
        return Lesson(None, f"{call.describe()} works alone{tried and f' on {tried}'}, so its route stays.")
    fault = " and ".join(
        f"{route_words(call.op, route)} {STATUS_WORDS[status]}" for route, status in failing.items()
    )
    if not working:
        others = "could be verified" if "inconclusive" in statuses.values() else "works"
        return Lesson(None, f"For {call.describe()}, {fault}, and no other route {others}.")
    subject = call.device, call.op, call.dtype
    name = hashlib.sha256(repr((subject, call.signature())).encode()).hexdigest()[:8]
    reason = f"{fault} at {call.sizes()} (learned route {name})"
    decision = Decision(*subject, tuple(failing), tuple(working), reason, "learned", call.signature())
    rule = LearnedRule(name, stack_key(), call, decision)
    stored.add_learned(rule)
    if blame := _objection(call, report, statuses):
        return Lesson(rule, blame, blames_settings=True)
    return Lesson(
        rule, f"For {call.describe()}, {fault}. That call now uses {route_words(call.op, working[0])}."
    )


def learned_rules() -> list[LearnedRule]:
    """Of every app and stack on this machine. One applies only where `rule.stack` is still the stack."""
    return stored.learned()


def forget(id: str | None = None) -> list[LearnedRule]:
    """Remove one learned route, or all, and return what was removed."""
    rules = [rule for rule in stored.learned() if id in (None, rule.id)]
    if id is not None and not rules:
        raise UsageError(f"There is no learned route {id!r}. `xcompat learned` lists them.")
    for rule in rules:
        stored.remove_learned(rule)
    return rules
