"""Turn a call that failed in an app into a route for all calls that may fail alike."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from xcompat.calls import Call, Exempt
from xcompat.errors import UsageError
from xcompat.learning.variation import Variation, working_routes
from xcompat.ops import all_routes, builtin_routes, family_of, is_op, is_route, route_words
from xcompat.pipeline.configure import in_force
from xcompat.pipeline.probe import report_for
from xcompat.policy import settings as user_settings
from xcompat.policy.decide import decide, objection
from xcompat.policy.model import Decision
from xcompat.policy.wording import learned_remedy
from xcompat.probing.results import BROKEN, STATUS_WORDS, CheckFinding, Report, Status
from xcompat.probing.tasks import Case, CaseReply, TorchWorker, Variants, Vary
from xcompat.progress import Narrator
from xcompat.store import routes as stored
from xcompat.store.reports import stack_key
from xcompat.store.routes import LearnedRule
from xcompat.text import listing
from xcompat.variables import case_timeout

_PATIENCE = 4
"""An app's calls are far larger than the probe's, and their float64 reference takes time."""
_LEAST_SECONDS_TO_VARY = 60


@dataclass(frozen=True)
class Lesson:
    rule: LearnedRule | None
    message: str
    blames_settings: bool = False


class Sighting(NamedTuple):
    """What became of the call in the app."""

    status: Status = "crash"
    route: str | None = None
    """It is to blame even if it works in the worker, whose values are not the app's."""
    verify: Callable[[str, Exempt | None], bool] | None = None
    """Tries a route on the app's own tensors."""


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


class _Study:
    """One call, in one worker."""

    def __init__(
        self, worker: TorchWorker, call: Call, routes: list[str], builtin: list[str], seen: Sighting
    ) -> None:
        self._worker, self._routes, self._seen = worker, routes, seen
        self.variants = worker.run(Vary(call))
        # Gradients can change torch's choice of kernel.
        for form in (self.variants.plain or call, call):
            self.call = form
            cases = (Case(self.call, route, from_app=True) for route in builtin if route in routes)
            self.replies = {case.route: worker.run(case) for case in cases}
            self.failing = {route: reply for route, reply in self.replies.items() if reply.status in BROKEN}
            if self.failing or self.call == call:
                break
        if self.call != self.variants.plain:
            self.variants = Variants(ops=(call.op,))
        self.is_reproduced = bool(self.failing)
        if not self.failing and seen.route:
            self.failing = {seen.route: CaseReply(seen.status)}

    def _working(self, call: Call, exempt: Exempt | None) -> tuple[str, ...]:
        routes = [each for each in self._routes if each not in self.failing]
        replies = working_routes(self._worker, call, routes, exempt, (call, *self.variants.smaller)[-1])
        right = [route for route, reply in replies.items() if reply.status == "ok"]
        if (verify := self._seen.verify) is None or call != self.call:
            return tuple(right)
        first = list(itertools.dropwhile(lambda route: not verify(route, exempt), replies))
        return tuple(route for route in first if route in right or route == first[0])

    def decisions(self, reason: str, earlier: list[Decision]) -> Iterator[Decision]:
        """After `earlier` ones against the same route, no call is spared any more."""
        variation = Variation(self._worker, self.failing, max(2 * case_timeout(), _LEAST_SECONDS_TO_VARY))
        is_first = not any(route in each.avoid for each in earlier for route in self.failing)
        avoid = tuple(
            dict.fromkeys(
                [*self.failing, *(route for each in earlier if not each.only for route in each.avoid)]
            )
        )
        self._routes = [each for each in self._routes if each not in avoid]
        may_spare = self.is_reproduced and is_first and len(avoid) == len(self.failing)
        exempt = variation.exempt(self.call, self.variants) if may_spare else None
        others = list(variation.other_dtypes(self.call, self.variants, exempt)) if self.is_reproduced else []
        for call, spared in ((self.call, exempt), *others):
            working = self._working(call, spared)
            if not working and call is self.call:
                return
            for op in self.variants.ops:
                if routes := tuple(route for route in working if is_route(op, route)):
                    yield Decision(
                        call.device, op, call.dtype, avoid, routes, reason, "learned", exempt=spared
                    )


def _rule_from(study: _Study, call: Call, fault: str, stack: str) -> LearnedRule | None:
    subject = call.device, study.call.op, call.dtype
    earlier = [
        each for each in stored.decisions_for(stack, False) if (each.device, each.op, each.dtype) == subject
    ]
    name = hashlib.sha256(repr(subject).encode()).hexdigest()[:8]
    decisions = list(
        study.decisions(f"{fault} at {call.sizes() or 'one size'} (learned route {name})", earlier)
    )
    covered = {(each.op, each.dtype) for each in decisions}
    replaced = (each for rule in stored.learned(stack) if rule.id == name for each in rule.decisions)
    kept = (each for each in replaced if (each.op, each.dtype) not in covered)
    return LearnedRule(name, stack, study.call, decisions[0], (*decisions[1:], *kept)) if decisions else None


def learn(call: Call, seen: Sighting | None = None) -> Lesson:
    """Make `call` again in the worker. If it fails there too, store routes for its kind."""
    seen, stack = seen or Sighting(), in_force().stack or stack_key()
    narrator, where = Narrator("Testing this machine's kernels."), "cpu" if call.device == "cpu" else None
    report = in_force().report or report_for(
        stack, where, False, False, case_timeout(), narrator, for_an_app=True
    )
    devices = report.repaired.devices if report.repaired else report.environment.devices
    device = next((each for each in devices if each.id == call.device), None)
    if not is_op(call.op) or device is None:
        return Lesson(None, f"xcompat has no routes for {call.describe()}.")
    known = _probed(call, report)
    if blame := _objection(call, report, known):
        return Lesson(None, blame, blames_settings=True)
    untestable = Lesson(None, f"{call.describe()} could not be tested alone, so its route stays.")
    if (replayable := family_of(call.op).replayable(call)) is None:
        return untestable
    builtin = builtin_routes(call.op, device.runtime)
    ruled_out = {route for route, status in known.items() if status in BROKEN}
    if ruled_out.issuperset(builtin):  # The app has then run on one of them all the same.
        ruled_out.remove(builtin[-1])
    routes = [each for each in all_routes(call.op, device.runtime) if each not in ruled_out]
    with TorchWorker(
        report.setup, case_timeout() * (1 if seen.status == "hang" else _PATIENCE), threads=None
    ) as worker:
        worker.use(device)
        study = _Study(worker, replayable, routes, builtin, seen)
        statuses: dict[str, str] = {
            route: reply.status for route, reply in (study.replies | study.failing).items()
        }
        if not study.failing:
            tried = listing([route_words(call.op, route) for route in statuses if statuses[route] == "ok"])
            alone = Lesson(
                None, f"{call.describe()} works alone{tried and f' on {tried}'}, so its route stays."
            )
            return untestable if "inconclusive" in statuses.values() else alone
        fault = " and ".join(
            f"{route_words(call.op, route)} {STATUS_WORDS[statuses[route]]}" for route in study.failing
        )
        rule = _rule_from(study, call, fault, stack)
    told = f"For {call.describe()}, {fault}"
    lesson = Lesson(None, f"{told}, and no other route was seen to work.")
    if rule is not None:
        stored.add_learned(rule)
        remedy = learned_remedy(rule.decision)
        blame = _objection(call, report, statuses)
        lesson = Lesson(rule, blame or (remedy if seen.verify else f"{told}. {remedy}"), bool(blame))
    if seen.status in ("crash", "hang"):
        place = f"In the module {call.module}: " * bool(call.module)
        kind: Literal["crash", "hang"] = "hang" if seen.status == "hang" else "crash"
        stored.add_finding(
            stack, CheckFinding(kind, call.op, call.module, call, place + lesson.message, mended=bool(rule))
        )
    return lesson


def learn_in_app(call: Call, seen: Sighting | None = None) -> Lesson:
    """The lesson holds in this process at once. Nothing that goes wrong here may stop the app."""
    try:
        lesson = learn(call, seen or Sighting("error"))
        if lesson.rule is not None:
            in_force().adopt(lesson.rule.decisions)
    except Exception as error:
        return Lesson(None, f"xcompat could not look for another route: {error}")
    return lesson


def forget(id: str | None = None) -> list[LearnedRule]:
    """Remove one learned route, or all, and return what was removed."""
    rules = [rule for rule in stored.learned() if id in (None, rule.id)]
    if id is not None and not rules:
        raise UsageError(f"There is no learned route {id!r}. `xcompat learned` lists them.")
    for rule in rules:
        stored.remove_learned(rule)
    return rules
