"""A report together with the policy that configure() would make of it: what `xcompat probe` shows."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from xcompat.policy import settings as user_settings
from xcompat.policy import stored
from xcompat.policy.decide import decide
from xcompat.policy.model import Policy
from xcompat.probing.cache import stack_key
from xcompat.probing.results import Report
from xcompat.progress import Progress
from xcompat.records import to_json
from xcompat.survey import probe


class Outcome(NamedTuple):
    report: Report
    policy: Policy

    def to_json(self) -> dict[str, Any]:
        return {**to_json(self.report), "policy": to_json(self.policy)}


def outcome(
    device: object = None,
    full: bool = False,
    refresh: bool = False,
    timeout: float | None = None,
    settings_file: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Outcome:
    settings = user_settings.load(settings_file)
    report = probe(device, full, refresh, timeout, progress=progress)
    remembered = stored.decisions_for(stack_key(), settings.options.get("tuned", True))
    return Outcome(report, decide(report, settings, remembered))
