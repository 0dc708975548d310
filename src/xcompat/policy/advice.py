"""What the user should hear of beside the decisions: late repairs, idle settings and tests with no verdict."""

from collections.abc import Collection, Iterator, Sequence

from xcompat.detection.model import RUNTIME_WORDS
from xcompat.ops import LIBRARY, OPS, routes_of
from xcompat.policy.model import STOCK
from xcompat.policy.settings import RouteSetting, Settings
from xcompat.probing.results import Report, Result
from xcompat.text import listing


def _why_idle(setting: RouteSetting, results: Sequence[Result], runtime: str) -> str | None:
    """Of a line of the settings whose route no call will take."""
    having = [
        words
        for each, words in RUNTIME_WORDS.items()
        if any(route.name == setting.route for op in setting.ops for route in routes_of(op, each))
    ]
    if setting.route not in (STOCK, LIBRARY) and RUNTIME_WORDS[runtime] not in having:
        return (
            f"Your settings name the route {setting.route!r}, which this machine does not have: it is for "
            f"{listing(having)}. That line does nothing here."
        )
    if setting.device not in (None, *(result.device for result in results)):
        return f"Your settings name the device {setting.device}, which is not among those tested."
    chosen = setting.route_on(runtime)
    covered = (each for each in results if each.route == chosen and setting.covers(*each.subject[:3]))
    if setting.dtype and {each.status for each in covered} == {"unsupported"}:
        return (
            f"Your settings name the route {setting.route!r} for {setting.dtype}, in which it took none of the "
            "probe's calls. Calls that it cannot take use the next working route."
        )
    return None


def _on_ops_without_a_kernel(settings: Settings, runtime: str) -> Iterator[str]:
    for op in OPS.values():
        flags = [route.flag or "" for route in routes_of(op.name, runtime) if route.builtin]
        if flags and not op.follows and all(settings.flags.get(flag) is False for flag in flags):
            yield (
                f"Your settings switch off every kernel that torch has for {op.words}, so an app that uses it "
                f"will stop with an error. Remove the line for {flags[-1]}."
            )


def advice_on(
    report: Report, results: Sequence[Result], settings: Settings, runtime: str, too_late: Collection[str]
) -> Iterator[str]:
    for trial in report.trials:
        if trial.kept and trial.id in too_late and settings.repairs.get(trial.id, True):
            from xcompat.fixes import set_commands

            commands = set_commands(trial.setup.variables, report.environment.os)
            yield (
                f"It is too late for a better remedy ({trial.reason}). Call xcompat.configure() before "
                f"`import torch`, or start the app with `xcompat run`{commands and f', or first type {commands}'}."
            )
    yield from filter(None, (_why_idle(setting, results, runtime) for setting in settings.routes))
    yield from _on_ops_without_a_kernel(settings, runtime)
    if unsure := [result for result in results if result.status == "inconclusive"]:
        kinds = listing(list(dict.fromkeys(OPS[result.op].words for result in unsure))[:3])
        yield (
            f"Some tests, such as {kinds}, gave no verdict ({unsure[0].detail}). "
            "They will be tried again next time."
        )
