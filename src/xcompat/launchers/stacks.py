"""The stack that a command looks at: that of xcompat's own Python, or an app's."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from xcompat import detection
from xcompat.progress import Progress
from xcompat.records import from_json
from xcompat.text import listing, say

if TYPE_CHECKING:
    from xcompat.detection.model import Environment
    from xcompat.pipeline.assessment import Assessment
    from xcompat.tuning.measuring import Tuning


class Stack:
    """That of this process."""

    app: str | None = None
    """What was given to --app."""
    python = sys.executable

    def detect(self) -> Environment:
        return detection.detect()

    def outcome(self, progress: Progress, settings: str | None = None, **options: Any) -> Assessment:
        from xcompat.pipeline.assessment import outcome

        return outcome(progress=progress, settings=settings, **options)

    def tune(self, progress: Progress, budget: float, device: str | None) -> Tuning:
        from xcompat.tuning.measuring import tune

        return tune(budget, progress, device=device)


class AppStack(Stack):
    def __init__(self, app: str) -> None:
        from xcompat.launchers import errands, targets
        from xcompat.store import app_variables

        target = targets.find(app)
        self.app, self.python = app, str(target.python)
        if names := sorted(app_variables.missing_here(self.python)):
            say(f"Using {listing(names)} as at the app's last start.")
        self._send = functools.partial(errands.send, target)

    def detect(self) -> Environment:
        from xcompat.detection.model import Environment

        return from_json(Environment, self._send("detect", Progress()))

    def outcome(self, progress: Progress, settings: str | None = None, **options: Any) -> Assessment:
        from xcompat.pipeline.assessment import Assessment
        from xcompat.policy.model import Policy
        from xcompat.probing.results import Report

        file = settings and os.path.abspath(os.path.expanduser(settings))
        body = self._send("probe", progress, settings=file, **options)
        return Assessment(from_json(Report, body), from_json(Policy, body["policy"]))

    def tune(self, progress: Progress, budget: float, device: str | None) -> Tuning:
        from xcompat.tuning.measuring import Tuning

        return from_json(Tuning, self._send("tune", progress, budget=budget, device=device))


def stack_of(app: str | None) -> Stack:
    return Stack() if app is None else AppStack(app)
