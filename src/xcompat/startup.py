"""`configure()`: probe, decide and apply, without importing torch."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from xcompat.calls import Watch
from xcompat.errors import XcompatWarning
from xcompat.importing import when_imported
from xcompat.policy import settings as user_settings
from xcompat.policy import stored, wording
from xcompat.policy.decide import decide, with_advice
from xcompat.policy.model import Policy
from xcompat.policy.settings import Settings
from xcompat.probing.cache import stack_key
from xcompat.probing.results import Report
from xcompat.progress import Narrator, Progress
from xcompat.survey import device_id, report_for
from xcompat.text import say
from xcompat.variables import DEFAULT_TIMEOUT, case_timeout, is_disabled, set_variables


class Configuration:
    """A policy that is in force. It also has the policy's own attributes: `decisions`, `flags`, and so on."""

    def __init__(self, policy: Policy, report: Report | None = None, idle_because: str = "") -> None:
        self.policy, self.report = policy, report
        self._idle_because = idle_because
        self._undo_steps: list[Callable[[], None]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "policy"), name)

    def summary(self) -> str:
        return self._idle_because or wording.summary(self.policy)

    def __str__(self) -> str:
        return self._idle_because or str(self.policy)

    def undo(self) -> None:
        """Put torch and the environment back as they were."""
        with _lock:
            while self._undo_steps:
                self._undo_steps.pop()()
            _active[:] = [each for each in _active if each[0] is not self]

    def _apply(self, watch: Watch | None, strict: bool) -> None:
        for repair in self.policy.repairs:
            self._undo_steps.append(set_variables(repair.setup.variables))
            if repair.setup.preload:
                from xcompat.detection.loaded import load_libraries

                load_libraries(repair.setup.preload)

        def install() -> None:
            with _forgiving(strict, "xcompat could not install its routes"):
                from xcompat.routing.install import Installation

                self._undo_steps.append(Installation(self.policy, watch).undo)

        self._undo_steps.append(when_imported("torch", after=install))


_lock = threading.RLock()
_active: list[tuple[Configuration, tuple[object, ...], Watch | None]] = []


@contextlib.contextmanager
def _forgiving(strict: bool, consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if strict:
            raise
        with contextlib.suppress(XcompatWarning):  # Not even `-W error` may stop the app.
            warnings.warn(f"{consequence}: {error}", XcompatWarning, stacklevel=4)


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


def _policy(
    device: str | None, settings: Settings, refresh: bool, timeout: float, progress: Progress
) -> tuple[Policy, Report]:
    stack = stack_key()
    remembered = stored.decisions_for(stack, settings.options.get("tuned", True))
    report = report_for(stack, device, False, refresh, timeout, progress)
    late = _too_late(report)
    policy = decide(report, settings, remembered, late)
    kept = {trial.id for trial in report.trials if trial.kept}
    unusable = late | {name for name in kept if not settings.repairs.get(name, True)}
    if unusable and kept - unusable:  # The other repairs were only ever verified together with these.
        report = report_for(stack, device, False, refresh, timeout, progress, unusable)
        policy = with_advice(decide(report, settings, remembered, _too_late(report)), policy.advice)
    return policy, report


def configure(
    device: object = None,
    *,
    routes: Mapping[str, str] | None = None,
    guards: Mapping[str, bool] | None = None,
    repairs: Mapping[str, bool] | None = None,
    flags: Mapping[str, bool | None] | None = None,
    settings: str | os.PathLike[str] | None = None,
    tuned: bool | None = None,
    refresh: bool = False,
    timeout: float | None = None,
    strict: bool = False,
    quiet: bool = False,
    watch: Watch | None = None,
) -> Configuration:
    """Keep torch off this machine's broken paths. It is best called before `import torch`, and works after.

    The first call on a machine probes it in a child process; later ones read the stored result. A wrong
    argument raises ValueError. Any other failure only warns, unless `strict`. docs/api.md has the rest.
    """
    if is_disabled():
        return Configuration(Policy(), idle_because="switched off by XCOMPAT_DISABLE.")
    options = {} if tuned is None else {"tuned": tuned}
    given = user_settings.from_arguments(
        routes=routes, guards=guards, repairs=repairs, flags=flags, options=options
    )
    request = (device_id(device), given, settings)
    seconds = DEFAULT_TIMEOUT if timeout is None else case_timeout(timeout)
    with _lock:
        for current, earlier, watching in list(_active):
            if request in (earlier, (None, Settings(), None)) and not refresh and watch in (None, watching):
                return current
            current.undo()
            watch = watch or watching
        from_file = Settings()
        with _forgiving(strict, "xcompat is ignoring its settings file"):
            from_file = user_settings.load(settings)
        with _forgiving(strict, "xcompat is using its usual timeout"):
            seconds = case_timeout(timeout)
        configuration = Configuration(Policy(), idle_because="could not start, so nothing is changed.")
        with _forgiving(strict, "xcompat could not start, and the app goes on without it"):
            progress = Progress() if quiet else Narrator("Testing this machine's kernels. This happens once.")
            made = Configuration(*_policy(request[0], from_file.plus(given), refresh, seconds, progress))
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(made.undo)
                made._apply(watch, strict)
                on_failure.pop_all()
            configuration = made
            _active.append((made, request, watch))
            for line in () if quiet else wording.changes(made.policy):
                say(line)
        return configuration
