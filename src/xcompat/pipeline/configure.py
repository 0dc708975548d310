"""`configure()`: probe, decide and apply, without importing torch. request.py says why imports come late."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping

from xcompat.errors import UsageError, XcompatWarning
from xcompat.importing import when_imported
from xcompat.store import settings_file
from xcompat.store.plans import ForeignDevice, Request, device_id
from xcompat.text import WARNING, as_typed, capitalized, log, say
from xcompat.variables import DEFAULT_TIMEOUT, case_timeout, is_disabled, set_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

    from xcompat.calls import Watch
    from xcompat.pipeline.on_demand import LateProbe
    from xcompat.policy.model import Decision, Policy, Standing
    from xcompat.probing.results import Report
    from xcompat.progress import Callback
    from xcompat.routing.install import Installation
    from xcompat.routing.on_demand import Need
    from xcompat.store.plans import Plan


class Configuration:
    """A policy that is in force. It also has the policy's own attributes: `decisions`, `flags`, and so on."""

    def __init__(self, plan: Plan, request: Request | None = None) -> None:
        self._plan, self._request, self.probed = plan, request, False
        self.stack = request.stack if request else None
        self.installed = False
        """Whether torch is imported and has the routes."""
        self._undo_steps: list[Callable[[], None]] = []
        self._is_silent = False
        self._installation: Installation | None = None
        self._callback: Callback | None = None

    @functools.cached_property
    def policy(self) -> Policy:
        from xcompat.policy.model import Policy
        from xcompat.records import from_json

        return from_json(Policy, self._plan["policy"])

    @functools.cached_property
    def report(self) -> Report | None:
        if (request := self._request) is None:
            return None
        from xcompat.pipeline.probe import stored_report

        return stored_report(request.stack, request.device, request.timeout, frozenset(self._plan["without"]))

    @functools.cached_property
    def _late_probe(self) -> LateProbe:
        from xcompat.pipeline.on_demand import LateProbe

        assert self._request is not None
        made = LateProbe(self._request, frozenset(self._plan["without"]), self.policy, self.report)
        self._undo_steps.append(made.close)
        return made

    def _examine(self, need: Need) -> Policy:
        """The app is about to make a call that has not been tested."""
        from xcompat.pipeline.assessment import plan_of

        before = self._plan
        self.policy = self._late_probe.meet(need, self._is_silent, self._callback)
        self.report = self._late_probe.report
        self._plan = plan_of(self.report, self.policy, before["without"], before["needs_early_start"])
        for line in self._plan["changes"]:
            if line not in before["changes"]:
                (log if self._is_silent else say)(line, WARNING)
        return self.policy

    def adopt(self, learned: tuple[Decision, ...]) -> None:
        """Put routes in force that were learned a moment ago."""
        from dataclasses import replace

        from xcompat.pipeline.assessment import plan_of

        if self._installation is not None:
            subjects = {(each.device, each.op, each.dtype, each.source) for each in learned}
            kept = (
                each
                for each in self.policy.decisions
                if (each.device, each.op, each.dtype, each.source) not in subjects
            )
            self.policy = replace(self.policy, decisions=(*learned, *kept))
            self._plan = plan_of(
                self.report, self.policy, self._plan["without"], self._plan["needs_early_start"]
            )
            self._installation.adopt(self.policy)

    def _install(self, watch: Watch | None) -> None:
        from xcompat.routing.install import Installation

        self._uninstall()
        self._installation = Installation(self.policy, watch, examine=self._examine)
        self.installed = True

    def _uninstall(self) -> None:
        if self._installation is not None:
            self._installation.undo()
        self._installation, self.installed = None, False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(object.__getattribute__(self, "policy"), name)

    def summary(self) -> str:
        return self._plan["summary"]

    @property
    def standing(self) -> Standing:
        from xcompat.policy.model import Standing

        if self.installed or (self._undo_steps and "torch" not in sys.modules):  # They go in with torch.
            return Standing(**self._plan["standing"])
        failed = "xcompat could not put its routes into torch."
        return Standing.unprotected(failed if self._request else capitalized(self.summary()))

    def account(self) -> list[str]:
        """What the user of an app hears at its start. A probe has already told of the changes."""
        standing, changes = self.standing, () if self.probed else self._plan["changes"]
        return [str(standing), *changes, self.summary()]

    def works(self, op: str, route: str, dtype: object, device: object = None) -> bool | None:
        """Whether that route gave right results here. None where it has not been tested."""
        from xcompat.policy.standing import works

        return works(self.report, self.policy, op, route, dtype, device_id(device))

    def __str__(self) -> str:
        return str(self.policy) if self._request else self.summary()

    def __repr__(self) -> str:
        return f"<xcompat {self.summary()}>"

    def undo(self) -> None:
        """Put torch and the environment back as they were."""
        with _lock:
            while self._undo_steps:
                self._undo_steps.pop()()
            _active[:] = [each for each in _active if each[0] is not self]

    def _apply(self, watch: Watch | None, strict: bool) -> None:
        for repair in self._plan["policy"]["repairs"]:
            self._undo_steps.append(set_variables(repair["setup"]["variables"]))
            if preload := repair["setup"]["preload"]:
                from xcompat.process.libraries import load_libraries

                load_libraries(preload)

        def after_import(module: str, step: Callable[[], None], if_it_fails: str) -> None:
            self._undo_steps.append(when_imported(module, after=_forgiving(strict, if_it_fails)(step)))

        def install() -> None:
            self._install(watch)
            self._undo_steps.append(self._uninstall)

        def protect(package: str) -> None:
            from xcompat.pipeline import packages

            self._undo_steps.append(packages.protect(package, self.policy.runtime))

        after_import("torch", install, "xcompat could not install its routes")
        for name in _ATTENTION_PACKAGES:
            after_import(name, functools.partial(protect, name), f"xcompat could not watch over {name}")
        after_import("multiprocessing", _hand_down, "xcompat cannot protect the app's child processes")


_lock = threading.RLock()
_active: list[tuple[Configuration, tuple[object, ...], Watch | None]] = []
_ATTENTION_PACKAGES = ("sageattention", "flash_attn", "xformers.ops")
_BAD_SETTINGS = "xcompat is ignoring its settings file"
_NOTHING_ASKED: tuple[object, ...] = (None, {}, None)


def _idle(because: str) -> Configuration:
    nothing: Any = {"policy": {}, "changes": [], "without": [], "needs_early_start": False}
    return Configuration(nothing | {"summary": because})


def in_force() -> Configuration:
    """What configure() last put in force. This neither probes nor waits for a probe."""
    for made, _, _ in _active[:]:
        return made
    return _idle("switched off by XCOMPAT_DISABLE." if is_disabled() else "could not start: see the console.")


@contextlib.contextmanager
def watched_by(watch: Watch) -> Iterator[None]:
    """For a while, the configuration in force has another watch. So has any that replaces it meanwhile."""

    def put_in(new: Watch | None) -> Watch | None:
        with _lock:
            for made, asked, old in _active[:]:
                _active[0] = made, asked, new
                made._install(new)
                return old
        return None

    usual = put_in(watch)
    try:
        yield
    finally:
        put_in(usual)


@contextlib.contextmanager
def _forgiving(strict: bool, consequence: str, kind: type[Exception] = Exception) -> Iterator[None]:
    try:
        yield
    except kind as error:
        if strict:
            raise
        with contextlib.suppress(XcompatWarning):  # Not even `-W error` may stop the app.
            warnings.warn(as_typed(f"{consequence}: {error}"), XcompatWarning, stacklevel=4)


def _checked(**sections: Mapping[str, object] | None) -> dict[str, Any]:
    """The overrides that were given. A wrong one is the programmer's mistake, and raises."""
    given = {name: items for name, items in sections.items() if items is not None}
    if given:
        from xcompat.policy.settings import from_arguments

        from_arguments(**given)
    return {name: dict(items) for name, items in given.items() if items}


def _activate(made: Configuration, asked: tuple[object, ...], watch: Watch | None, strict: bool) -> None:
    if _active:  # Only now, so that a failure to make the new one leaves the app protected.
        watch = watch or _active[0][2]
        _active[0][0].undo()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(made.undo)
        made._apply(watch, strict)
        on_failure.pop_all()
    _active.append((made, asked, watch))


def _hand_down() -> None:
    """A spawned child, such as a DataLoader's on Windows, runs nothing that stands under `__main__`."""
    from xcompat.process.inheritance import hand_down

    hand_down(
        _inherit, lambda: next(((made._plan, made._request, asked) for made, asked, _ in _active), None)
    )


def _inherit(state: tuple[Plan, Request, tuple[object, ...]]) -> None:
    plan, request, asked = state
    with _lock, _forgiving(False, "xcompat could not protect this child process"):
        if not is_disabled() and not (_active and _active[0][0]._plan["policy"] == plan["policy"]):
            _activate(Configuration(plan, request), asked, None, False)


def _configuration(
    request: Request, refresh: bool, quiet: bool, strict: bool, progress: Callback | None
) -> Configuration:
    plan = None if refresh else request.recall()
    if plan is not None and not (plan["needs_early_start"] and "torch" in sys.modules):
        return Configuration(plan, request)
    from xcompat.pipeline.assessment import resolve
    from xcompat.policy.settings import from_source
    from xcompat.progress import Narrator, Progress, Relay
    from xcompat.store import routes
    from xcompat.store.cache import writable_dir

    readable = settings_file.NO_FILE
    with _forgiving(strict, _BAD_SETTINGS):
        from_source(request.settings)
        readable = request.settings
    if readable != request.settings:  # A plan under the bad file's name would silence the warning.
        request = Request(request.device, request.arguments, readable, request.timeout)
    later = " Later starts reuse the results." if not refresh and writable_dir("") else ""
    narrator = Narrator(f"Testing this machine's kernels.{later}")
    found, plan = resolve(
        request, refresh, Relay(Progress() if quiet else narrator, progress), for_an_app=True
    )
    made = Configuration(plan, request)
    made.report, made.policy, made.probed = found.report, found.policy, narrator.has_spoken
    if made.probed and routes.learned() and not routes.learned(request.stack):
        say(
            "routes that were learned with another Python, torch, driver or variables do not apply here. "
            "If an image goes wrong again, type `xcompat check --next` and start the app.",
            WARNING,
        )
    return made


def probe_again() -> None:
    """As the app first asked, since variables that it has set by now would make it another stack."""
    with _lock:
        current, asked, _ = _active[0] if _active else (None, _NOTHING_ASKED, None)
        if current is None or current._request is None:
            configure(refresh=True, strict=True)
        else:
            _activate(_configuration(current._request, True, False, True, None), asked, None, True)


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
    quiet: bool | Literal["unless probing"] = False,
    watch: Watch | None = None,
    progress: Callback | None = None,
) -> Configuration:
    """Keep torch off this machine's broken paths. It is best called before `import torch`, and works after.

    The first call on a machine probes it in a child process; later ones read the stored result. A wrong
    argument raises ValueError. Any other failure only warns, unless `strict`. docs/api.md has the rest.
    """
    if is_disabled():
        return _idle("switched off by XCOMPAT_DISABLE.")
    options = None if tuned is None else {"tuned": tuned}
    arguments = _checked(routes=routes, guards=guards, repairs=repairs, flags=flags, options=options)
    seconds = DEFAULT_TIMEOUT if timeout is None else case_timeout(timeout)
    if not isinstance(settings, str | os.PathLike | None):
        raise UsageError(f"`settings` must be the path of a file, not {type(settings).__name__}.")
    if watch is not None and not hasattr(getattr(watch, "observer", None), "begin"):
        raise UsageError("`watch` must be an xcompat.calls.Watch, whose observer has begin() and end().")
    if progress is not None and not callable(progress):
        raise UsageError("`progress` must be a function of a stage, the steps done and the steps in all.")
    asked = None
    with _forgiving(strict, "Nothing was changed", ForeignDevice):
        name = device_id(device)
        asked = (name, arguments, settings and os.fspath(settings))
    if asked is None:
        return _idle(f"nothing is changed on {device}.")
    with _lock:
        current, earlier, watching = _active[0] if _active else (None, None, None)
        if current and asked in (earlier, _NOTHING_ASKED) and not refresh:
            if watch not in (None, watching):
                _activate(Configuration(current._plan, current._request), earlier or asked, watch, strict)
            return _active[0][0]
        source, silent = settings_file.NO_FILE, bool(quiet) and quiet != "unless probing"
        with _forgiving(strict, _BAD_SETTINGS):
            source = settings_file.read(settings)
        with _forgiving(strict, "xcompat is using its usual timeout"):
            seconds = case_timeout(timeout)
        with _forgiving(strict, "xcompat could not start, and changes nothing"):
            made = _configuration(
                Request(name, arguments, source, seconds), refresh, silent, strict, progress
            )
            made._is_silent, made._callback = silent, progress
            _activate(made, asked, watch, strict)
            for line in () if quiet and not made.probed else made._plan["changes"]:
                say(line, WARNING)
            if quiet != "unless probing":  # A launcher says the rest itself.
                for line in (*(made._plan["changes"] if silent else ()), made.summary()):
                    log(line)
        return _active[0][0] if _active else _idle("could not start, so nothing is changed.")
