"""From a fault in the app's own call to a finding, a stored route and a right result."""

import collections
import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from xcompat import failures
from xcompat.calls import Call, Exempt
from xcompat.checking import sentences
from xcompat.checking.attempt import Attempt
from xcompat.checking.outcome import CheckResult
from xcompat.learning.replay import Sighting, learn_in_app
from xcompat.ops import private
from xcompat.pipeline.configure import in_force
from xcompat.probing.results import CheckFinding, Status
from xcompat.store import routes as stored
from xcompat.text import WARNING, say

_LESSONS_PER_OP = 3
_Spot = tuple[int, ...] | None


class Mender:
    def __init__(self, result: CheckResult, on_finding: Callable[[], None]) -> None:
        self._result, self._on_finding = result, on_finding
        self._lessons: collections.Counter[tuple[str, str]] = collections.Counter()
        self._lock = threading.RLock()

    def tell(self, finding: CheckFinding, said: str = "") -> None:
        """Once for each fault. An overflow spreads, so only its first place counts."""

        def subject(each: CheckFinding) -> object:
            return (each.kind, each.op, each.call.dtype) if each.blames_a_kernel else each.kind

        findings = self._result.findings
        at = next((at for at, each in enumerate(findings) if subject(each) == subject(finding)), None)
        if at is None:
            findings.append(finding)
        elif findings[at].mended:  # The later lesson has replaced the earlier.
            findings[at] = finding
        elif not said:
            return
        say(finding.message.removeprefix(said).strip(), WARNING)
        if stack := in_force().stack:
            stored.add_finding(stack, finding)
        self._on_finding()

    def after_wrong_result(self, attempt: Attempt, finding: CheckFinding, output: Any, spot: _Spot) -> Any:
        return next(iter(self._mend(attempt, finding, "wrong", spot)), output)

    def after_detour(self, attempt: Attempt, call: Call, output: Any) -> Any:
        return next(iter(self._mend(attempt, sentences.refusal(call), "error", None)), output)

    def after_error(self, attempt: Attempt, call: Call, error: RuntimeError) -> Any:
        """Raises `error`, unless the kernel is at fault and another route works."""
        if not attempt.blames_kernel(error):
            raise error
        if failures.classify(str(error)) == "dead":
            attempt.before = None  # Nothing more can run in this process.
        for output in self._mend(attempt, sentences.failure(call, failures.first_line(error)), "error", None):
            return output
        raise error

    def _mend(self, attempt: Attempt, finding: CheckFinding, status: Status, spot: _Spot) -> list[Any]:
        """The right result, if one could be made."""

        def right_result(route: str | None = None) -> list[Any]:
            try:
                output = attempt.again(route)
                return [output] * (attempt.judge(output, spot).verdict != "wrong")
            except private.FAILURES:
                return []

        def verify(route: str, exempt: Exempt | None) -> bool:
            in_use, attempt.operation.exempt = attempt.operation.exempt, exempt
            try:
                return bool(right_result(route))
            finally:
                attempt.operation.exempt = in_use

        call, can_repeat = finding.call, attempt.before is not None
        with self._lock:
            self._lessons[call.op, call.dtype] += 1
            count = self._lessons[call.op, call.dtype]
            if count > _LESSONS_PER_OP:
                return right_result() if can_repeat else []
            say(f"{finding.message} Looking for a way around it...", WARNING)
            # One wrong result that never comes back is no reason for a slower route.
            is_firm = status == "wrong" and (count > 1 or not right_result())
            taken = attempt.operation.taken(attempt.args) if is_firm else None
            with contextlib.suppress(RuntimeError):  # The context may be dead.
                torch.cuda.empty_cache()  # The worker needs room on the card.
            lesson = learn_in_app(call, Sighting(status, taken, verify if can_repeat else None))
            outputs = right_result() if can_repeat else []
        ending = (
            "This run goes on with the right result."
            if outputs
            else "Start the app again." * bool(lesson.rule)
        )
        message = f"{finding.message} {lesson.message} {ending}".strip()
        self.tell(replace(finding, message=message, mended=bool(outputs)), finding.message)
        return outputs
