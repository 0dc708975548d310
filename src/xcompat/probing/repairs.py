"""The search for changes to the environment that mend a fault. It only keeps what it has seen work."""

import fnmatch
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol

from xcompat import fixes
from xcompat.detection import gpus, readings
from xcompat.detection.model import Device, Environment
from xcompat.ops import DTYPES, OPS, family_of, route_words
from xcompat.probing.devices import in_use
from xcompat.probing.results import BROKEN, FAULTS, Report, Result, Sweep, Trial
from xcompat.probing.setups import Setup
from xcompat.records import from_json

ReadTime = Literal["import", "init", "first", "call"]
"""When a change takes hold: at `import torch`, when the GPU runtime starts, at first use, or on every call."""
_BEARABLE_SLOWING = 1.5


@dataclass(frozen=True)
class Candidate:
    """Its variables and evidence are in fixes.json, under the same id."""

    id: str
    runtimes: tuple[str, ...]
    read: ReadTime
    findings: tuple[str, ...] = ()
    """Tried only with one of these, which supplies the variables. Such a repair changes the devices."""
    goes_with: str | None = None
    """An earlier repair that joins this trial, since neither may help alone."""
    yields_to: tuple[str, ...] = ()
    """Variables that rule it out when the user has set them."""
    ops: tuple[str, ...] = ("*",)
    routes: tuple[str, ...] | None = None
    also_touches: tuple[str, ...] = ()
    """Routes that it may change, beside those that it is tried for."""
    dtypes: tuple[str, ...] = DTYPES
    statuses: tuple[str, ...] = tuple(sorted(FAULTS))
    detail: str = ""
    needs_every_op: bool = False
    """Where only one of `ops` is broken, a rewrite onto the other is the smaller change."""
    flags: dict[str, bool] = field(default_factory=dict)
    preloads_nvrtc: bool = False
    own_miopen_database: bool = False
    """MIOpen stores its choices. The user's would bring a bad kernel back, and ours would outlast the repair."""
    needs_aotriton_opt_in: bool = False


class Bench(Protocol):
    """Runs cases under a setup."""

    def retry(self, setup: Setup, failed: Result, before: Sweep) -> bool:
        """Whether the op, dtype and route of `failed` now work."""

    def sweep(self, setup: Setup, before: Sweep, standing: tuple[Result, ...]) -> Sweep | None:
        """All that `before` had tested, once more but for the verdicts in `standing`."""

    def seconds(self, setup: Setup, healthy: Result) -> float | None:
        """The time of a call of a real size on that route."""


@functools.cache
def candidates() -> tuple[Candidate, ...]:
    """In the order of trial, which also bounds the search: one retry and one sweep each, at most."""
    return tuple(
        from_json(Candidate, each) for each in json.loads(Path(__file__).with_suffix(".json").read_bytes())
    )


def _in_use(sweep: Sweep) -> dict[str | None, Device]:
    return {device.id: device for device in in_use(sweep.devices)}


def _touches(candidate: Candidate, result: Result) -> bool:
    """Whether it may change that route, or the library that the route is built on."""
    family = {op.name for op in family_of(result.op).ops}
    is_rewrite = any(each.needs for each in OPS[result.op].routes if each.name == result.route)
    on_route = candidate.routes is None or result.route in (*candidate.routes, *candidate.also_touches)
    return (on_route or is_rewrite) and any(fnmatch.filter(family, pattern) for pattern in candidate.ops)


def untouched(repairs: Collection[str], results: Iterable[Result]) -> tuple[Result, ...]:
    """The verdicts that stand under these repairs. No fault does, since its cause may lie in another op."""
    made = [each for each in candidates() if each.id in repairs]
    return tuple(
        result
        for result in results
        if result.status in ("ok", "unsupported")
        and not any(each.findings or _touches(each, result) for each in made)
    )


def _targets(candidate: Candidate, sweep: Sweep) -> list[Result]:
    """The faults that it may mend, the most telling first."""
    devices = _in_use(sweep)
    if not candidate.findings:  # No library's switch revives a device on which nothing runs.
        alive = {result.device for result in sweep.results if result.status == "ok"}
        devices = {name: device for name, device in devices.items() if name in alive}
    if candidate.needs_aotriton_opt_in:
        devices = {
            name: device
            for name, device in devices.items()
            if gpus.needs_aotriton_opt_in(device.architecture)
        }
    targets = [
        result
        for result in sweep.results
        if result.device in devices
        and result.status in candidate.statuses
        and result.dtype in candidate.dtypes
        and (candidate.routes is None or result.route in candidate.routes)
        and any(fnmatch.fnmatchcase(result.op, pattern) for pattern in candidate.ops)
        and re.search(candidate.detail, result.detail, re.IGNORECASE)
    ]
    if candidate.needs_every_op and {each.op for each in targets} != set(candidate.ops):
        return []
    return sorted(targets, key=lambda each: (each.inferred, OPS[each.op].variant))


def _change(
    candidate: Candidate, environment: Environment, users_variables: Mapping[str, str], databases: Path
) -> Setup | None:
    """None where it does not suit this machine, or the user's own variables contradict it or already do it."""
    if environment.runtime not in candidate.runtimes or users_variables.keys() & candidate.yields_to:
        return None
    if candidate.preloads_nvrtc:
        files = readings.nvrtc_files(environment.facts) if environment.facts else ()
        return Setup(preload=files) if files else None
    if candidate.findings:
        offers = (each.variables for each in environment.findings if each.id in candidate.findings)
        variables = next(filter(None, offers), {})
    else:
        variables = fixes.entries()[candidate.id].variables
    folder = str(databases / candidate.id)
    free = {
        name: value.replace("{folder}", folder)
        for name, value in variables.items()
        if name not in users_variables
    }
    fixed = {name: value for name, value in variables.items() if value != "{folder}"}
    overruled = any(users_variables.get(name, value) != value for name, value in fixed.items())
    if overruled or not (free or candidate.flags):
        return None
    if candidate.own_miopen_database:
        free["MIOPEN_USER_DB_PATH"] = folder
    return Setup(free, flags=dict(candidate.flags))


def _by_card(sweep: Sweep) -> dict[tuple[object, ...], Result]:
    """Hiding a device renumbers the others, an override renames its target, and Linux gives many one name."""
    cards = {device.id: (device.name, device.memory_bytes) for device in sweep.devices}
    return {(cards[result.device], *result.subject[1:]): result for result in sweep.results}


def _keeping_faults(before: Sweep, after: Sweep) -> Sweep:
    """A route that a repair takes out of torch's reach is not mended; its replacement must stay."""
    old = {result.subject: result for result in before.results if result.status in FAULTS}
    results = (
        old.get(each.subject, each) if each.status == "unsupported" else each for each in after.results
    )
    return replace(after, results=tuple(results))


def _name(result: Result) -> str:
    return f"{result.op} on {route_words(result.op, result.route)}"


def _harm(before: Sweep, after: Sweep) -> str | None:
    old, devices = _by_card(before), _in_use(after)
    for subject, result in _by_card(after).items():
        earlier = old.get(subject)
        if earlier is None or result.device not in devices:
            continue
        out_of_reach = earlier.status == "unsupported" and not earlier.inferred
        if (result.status in BROKEN and earlier.status in ("ok", "slow")) or (
            result.is_broken and (out_of_reach or earlier.only)
        ):
            return f"it broke {_name(result)}"
        if result.status in ("slow", "unsupported") and earlier.status == "ok":
            return f"it took the speed of {_name(result)} away"
    return None


def _judge(targets: list[Result], before: Sweep, after: Sweep | None) -> tuple[bool, str]:
    """Whether to keep the repair, and why."""
    if after is None:
        return False, f"it did not mend {_name(targets[0])}"
    old, new = _by_card(before), _by_card(after)
    left, aimed_at = {subject[0] for subject in new}, set(targets)
    successor = next(iter(new))[0] if new else None  # The card that apps get in place of a hidden one.
    gained = {subject for subject, result in old.items() if result.status == "unsupported"}
    working = {
        subject
        for subject, result in new.items()
        if result.status == "ok" or (result.only and subject in gained)
    }
    mended = {
        result
        for (card, *subject), result in old.items()
        if result in aimed_at and (card if card in left else successor, *subject) in working
    }
    if not mended:
        return False, f"it did not mend {_name(targets[0])}"
    harm = _harm(before, after)
    return harm is None, harm or f"it mends {_name(next(each for each in targets if each in mended))}"


def _slowing(
    candidate: Candidate, targets: list[Result], before: Sweep, bench: Bench, setups: tuple[Setup, Setup]
) -> str | None:
    """A repair acts on all calls. It is not worth slowing the healthy ones for faults that have another route."""
    working = [each for each in before.results if each.status == "ok" and each.device in _in_use(before)]
    healthy = [
        each
        for each in working
        if each.route in (candidate.routes or ())
        and _touches(candidate, each)
        and family_of(each.op).timed_case(each.op, each.dtype)
    ]
    rerouted = {each.subject[:3] for each in working} | set(before.open)
    if not healthy or any(each.subject[:3] not in rerouted for each in targets):
        return None
    most_used = min(healthy, key=lambda each: (not OPS[each.op].up_front, each.dtype != "float16"))
    old, new = (bench.seconds(setup, most_used) for setup in setups)
    if old and new and new > _BEARABLE_SLOWING * old:
        return f"it makes {_name(most_used)} take {new / old:.1f} times as long"
    return None


def _labels(targets: list[Result]) -> tuple[str, ...]:
    return tuple(" ".join(each.subject) for each in targets)


def _is_due(earlier: Trial | None, targets: list[Result]) -> bool:
    return bool(targets) and not (
        earlier and (earlier.kept or set(_labels(targets)) <= set(earlier.aimed_at))
    )


def has_untried(report: Report, users_variables: Mapping[str, str], without: Collection[str]) -> bool:
    """Whether a search would make a trial."""
    trials = {trial.id: trial for trial in report.trials}
    return any(
        each.id not in without
        and _change(each, report.environment, users_variables, Path()) is not None
        and _is_due(trials.get(each.id), _targets(each, report.repaired or report.found))
        for each in candidates()
    )


def search(
    report: Report,
    bench: Bench,
    users_variables: Mapping[str, str],
    without: Collection[str],
    miopen_databases: Path,
    save: Callable[[Report], object] = lambda report: None,
) -> Report:
    """Goes on from the trials that `report` has, and hands it to `save` after each new one."""
    trials = {trial.id: trial for trial in report.trials}
    unused: dict[str, Setup] = {}
    for candidate in candidates():
        change = _change(candidate, report.environment, users_variables, miopen_databases)
        earlier, current = trials.get(candidate.id), report.repaired or report.found
        if change is None or candidate.id in without or (earlier and earlier.kept):
            continue
        unused[candidate.id] = change
        if not _is_due(earlier, targets := _targets(candidate, current)):
            continue
        changes = {name: each for name, each in unused.items() if name in (candidate.id, candidate.goes_with)}
        proposed = functools.reduce(Setup.plus, changes.values(), report.setup)
        tried = earlier.aimed_at if earlier else ()
        target = min(targets, key=lambda each: _labels([each])[0] in tried)
        # One case cannot speak for a whole device, which may have other faults behind this one.
        promising = bool(candidate.findings) or bench.retry(proposed, target, current)
        after = bench.sweep(proposed, current, untouched(changes, current.results)) if promising else None
        kept, reason = _judge(targets, current, after)
        if kept and (cost := _slowing(candidate, targets, current, bench, (report.setup, proposed))):
            kept, reason = False, cost
        if kept and after is not None:
            report = replace(
                report, repaired=after if candidate.findings else _keeping_faults(current, after)
            )
            # The order of the kept trials is that of their setups.
            trials = {name: trial for name, trial in trials.items() if name not in changes}
            trials |= {name: Trial(name, unused.pop(name), True, reason) for name in changes}
        else:
            trials[candidate.id] = Trial(candidate.id, change, False, reason, _labels(targets))
        save(report := replace(report, trials=tuple(trials.values())))
    return report
