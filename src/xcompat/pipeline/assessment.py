"""A report together with the policy that configure() makes of it, which is also what `xcompat probe` shows."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from xcompat.detection import detect
from xcompat.detection.model import Environment
from xcompat.errors import UsageError, XcompatError
from xcompat.pipeline.probe import probe, report_for
from xcompat.policy import settings as user_settings
from xcompat.policy import wording
from xcompat.policy.decide import decide, with_advice
from xcompat.policy.model import Policy
from xcompat.policy.standing import standing
from xcompat.probing.results import Report
from xcompat.progress import Progress
from xcompat.records import to_json
from xcompat.store import routes as stored
from xcompat.store import settings_file
from xcompat.store.plans import Request, device_id
from xcompat.variables import case_timeout, is_disabled

if TYPE_CHECKING:
    from xcompat.store.plans import Plan


@dataclass(frozen=True)
class Assessment:
    report: Report
    policy: Policy
    error: str | None = None
    """Why the probe could not start."""

    @property
    def works(self) -> bool:
        """Whether every op has a route that was seen to work."""
        verified = self.policy.verified
        return not self.policy.stranded and all(
            verified.get(each.device, {}).get(f"{each.op} {each.dtype}", True)
            for each in self.report.final_results
            if each.status == "inconclusive"
        )

    def to_json(self) -> dict[str, Any]:
        error = {"error": self.error} if self.error else {}
        return {**to_json(self.report), "policy": to_json(self.policy), **error}


def _gpu_runtime_has_started() -> bool:
    """torch.cuda.is_available() starts it too, and leaves no trace in torch."""
    if sys.platform != "linux":
        return True
    opened = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            opened.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return bool(opened & {"/dev/kfd", "/dev/dxg", "/dev/nvidiactl"})


def _too_late(report: Report) -> frozenset[str]:
    kept = [trial for trial in report.trials if trial.kept]
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if not kept or cuda is None:
        return frozenset()
    from xcompat.probing.repairs import candidates

    in_use = cuda.is_initialized()
    passed = {"import": True, "init": in_use or _gpu_runtime_has_started(), "first": in_use, "call": False}
    read = {candidate.id: candidate.read for candidate in candidates()}
    return frozenset(
        trial.id
        for trial in kept
        if passed[read[trial.id]] and not trial.setup.variables.items() <= os.environ.items()
    )


def settings_of(request: Request) -> user_settings.Settings:
    return user_settings.from_source(request.settings).plus(user_settings.from_arguments(**request.arguments))


def plan_of(report: Report | None, policy: Policy, without: Collection[str], needs_early_start: bool) -> Plan:
    return {
        "policy": to_json(policy),
        "summary": wording.summary(policy),
        "standing": to_json(standing(report, policy)),
        "changes": wording.changes(policy),
        "without": sorted(without),
        "needs_early_start": needs_early_start,
    }


def resolve(
    request: Request, refresh: bool, progress: Progress, full: bool = False, for_an_app: bool = False
) -> tuple[Assessment, Plan]:
    """Probe if need be, decide, and keep the plan for the next start."""
    settings = settings_of(request)

    def report_without(repairs: frozenset[str]) -> Report:
        anew = refresh and not repairs  # The first refresh has retired the other reports.
        return report_for(
            request.stack, request.device, full, anew, request.timeout, progress, repairs, for_an_app
        )

    first = report = report_without(frozenset())
    late = _too_late(first)
    kept = {trial.id for trial in first.trials if trial.kept}
    unusable = late | {name for name in kept if not settings.repairs.get(name, True)}
    without = unusable if kept - unusable else frozenset()
    if without:  # The other repairs were only ever verified together with these.
        report = report_without(without)
    inputs = request.inputs()
    remembered = stored.decisions_for(request.stack, settings.options.get("tuned", True))
    policy = decide(first, settings, remembered, late)
    if without:
        policy = with_advice(decide(report, settings, remembered, _too_late(report)), policy.advice)
    plan = plan_of(report, policy, without, bool(kept))
    if first.serves_an_app and report.serves_an_app and not (kept and "torch" in sys.modules):
        request.remember(plan, inputs)
    return Assessment(replace(report, check_findings=stored.findings(request.stack)), policy), plan


def describe_machine() -> Environment:
    """`detect`, with an annotation that a job can read."""
    return detect()


def assess(
    settings: str | None = None,
    device: str | None = None,
    full: bool = False,
    refresh: bool = False,
    timeout: float | None = None,
    *,
    progress: Progress,
) -> Assessment:
    """A probe that cannot start is a result too: it is what a maintainer most needs to hear of."""
    if is_disabled():
        return Assessment(probe(), Policy())
    file, data = settings_file.read(settings)
    request = Request(device_id(device), {}, (file and os.path.abspath(file), data), case_timeout(timeout))
    try:
        return resolve(request, refresh, progress, full)[0]
    except UsageError:
        raise
    except XcompatError as error:
        machine = getattr(error, "environment", None) or detect()
        return Assessment(Report(machine, (), finished=False), Policy(machine.runtime), str(error))
