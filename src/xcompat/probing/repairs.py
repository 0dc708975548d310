"""The search for changes to the environment that mend a fault. It only keeps what it has seen work."""

import fnmatch
import functools
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol

from xcompat import fixes
from xcompat.detection import gpus, readings
from xcompat.detection.model import Device, Environment
from xcompat.ops import DTYPES, OPS, route_words
from xcompat.probing.results import BROKEN, FAULTS, Result, Sweep, Trial
from xcompat.probing.setups import Setup
from xcompat.records import from_json

ReadTime = Literal["import", "init", "first", "call"]
"""When a change takes hold: at `import torch`, when the GPU runtime starts, at first use, or on every call."""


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

    def retry(self, setup: Setup, failed: Result) -> bool:
        """Whether the op, dtype and route of `failed` now work."""

    def sweep(self, setup: Setup) -> Sweep | None: ...


@functools.cache
def candidates() -> tuple[Candidate, ...]:
    """In the order of trial, which also bounds the search: one retry and one sweep each, at most."""
    return tuple(
        from_json(Candidate, each) for each in json.loads(Path(__file__).with_suffix(".json").read_bytes())
    )


def _in_use(sweep: Sweep) -> dict[str | None, Device]:
    """The devices that apps compute on. Integrated graphics behind another card do not decide a repair."""
    return {
        device.id: device
        for index, device in enumerate(sweep.devices)
        if index == 0 or not (device.integrated or gpus.amd(device.architecture).integrated)
    }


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
        if result.status in BROKEN and (earlier.status in ("ok", "slow") or out_of_reach):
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
    working = {subject for subject, result in new.items() if result.status == "ok"}
    mended = {
        result
        for (card, *subject), result in old.items()
        if result in aimed_at and (card if card in left else successor, *subject) in working
    }
    if not mended:
        return False, f"it did not mend {_name(targets[0])}"
    harm = _harm(before, after)
    return harm is None, harm or f"it mends {_name(next(each for each in targets if each in mended))}"


def search(
    environment: Environment,
    found: Sweep,
    bench: Bench,
    users_variables: Mapping[str, str],
    without: Collection[str],
    miopen_databases: Path,
) -> tuple[tuple[Trial, ...], Sweep | None]:
    """The trials, and the results under those that were kept."""
    trials: dict[str, Trial] = {}
    unused: dict[str, Setup] = {}
    setup, current = Setup(), found
    for candidate in candidates():
        change = _change(candidate, environment, users_variables, miopen_databases)
        if change is None or candidate.id in without:
            continue
        unused[candidate.id] = change
        if not (targets := _targets(candidate, current)):
            continue
        changes = {name: each for name, each in unused.items() if name in (candidate.id, candidate.goes_with)}
        proposed = functools.reduce(Setup.plus, changes.values(), setup)
        # One case cannot speak for a whole device, which may have other faults behind this one.
        promising = bool(candidate.findings) or bench.retry(proposed, targets[0])
        after = bench.sweep(proposed) if promising else None
        kept, reason = _judge(targets, current, after)
        if kept and after is not None:
            setup, current = proposed, after if candidate.findings else _keeping_faults(current, after)
            trials |= {name: Trial(name, unused.pop(name), True, reason) for name in changes}
        else:
            trials[candidate.id] = Trial(candidate.id, change, False, reason)
    return tuple(trials.values()), None if current is found else current
