"""The search for changes to the environment that mend a fault. It only keeps what it has seen work."""

from __future__ import annotations

import fnmatch
import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from xcompat import fixes
from xcompat.catalog import DTYPES, route_words
from xcompat.detection import gpus, readings
from xcompat.detection.model import Environment
from xcompat.probing.results import BROKEN, FAULTS, Result, Setup, Sweep, Trial
from xcompat.records import from_json

ReadTime = Literal["import", "init", "first", "call"]
"""When a change takes hold: at `import torch`, when the GPU runtime starts, at first use, or on every call."""


@dataclass(frozen=True)
class Candidate:
    """Its variables and evidence are in fixes.json, under the same id."""

    id: str
    runtimes: tuple[str, ...]
    read: ReadTime
    finding: str | None = None
    """Tried only with this finding, which supplies the variables."""
    ops: tuple[str, ...] = ("*",)
    routes: tuple[str, ...] | None = None
    dtypes: tuple[str, ...] = DTYPES
    statuses: tuple[str, ...] = tuple(sorted(FAULTS))
    detail: str = ""
    needs_every_op: bool = False
    """Where only one of `ops` is broken, a rewrite onto the other is the smaller change."""
    flags: dict[str, bool] = field(default_factory=dict)
    preloads_nvrtc: bool = False
    narrows_miopen: bool = False
    needs_aotriton_opt_in: bool = False


class Bench(Protocol):
    """Runs cases under a setup."""

    def retry(self, setup: Setup, failed: Result) -> bool:
        """Whether the op, dtype and route of `failed` now work."""

    def sweep(self, setup: Setup) -> Sweep | None: ...


@functools.cache
def candidates() -> tuple[Candidate, ...]:
    """In the order of trial, which also bounds the search: each is tried once at most."""
    return tuple(
        from_json(Candidate, each) for each in json.loads(Path(__file__).with_suffix(".json").read_bytes())
    )


def _targets(candidate: Candidate, results: Sequence[Result]) -> list[Result]:
    targets = [
        result
        for result in results
        if result.status in candidate.statuses
        and result.dtype in candidate.dtypes
        and (candidate.routes is None or result.route in candidate.routes)
        and any(fnmatch.fnmatchcase(result.op, pattern) for pattern in candidate.ops)
        and re.search(candidate.detail, result.detail, re.IGNORECASE)
    ]
    return [] if candidate.needs_every_op and {each.op for each in targets} != set(candidate.ops) else targets


def _setup(candidate: Candidate, environment: Environment, miopen_databases: Path | None) -> Setup | None:
    if candidate.finding is not None:
        finding = next((each for each in environment.findings if each.id == candidate.finding), None)
        return Setup(dict(finding.variables)) if finding and finding.variables else None
    if candidate.preloads_nvrtc:
        files = readings.nvrtc_files(environment.facts) if environment.facts else ()
        return Setup(preload=files) if files else None
    architectures = [device.architecture or "" for device in environment.devices]
    if candidate.needs_aotriton_opt_in and not any(map(gpus.needs_aotriton_opt_in, architectures)):
        return None
    variables = dict(fixes.entries()[candidate.id].variables)
    if candidate.narrows_miopen and miopen_databases is not None:
        # MIOpen would write the narrowed choices into the user's database, where they outlast the repair.
        variables["MIOPEN_USER_DB_PATH"] = str(miopen_databases / candidate.id)
    return Setup(variables, flags=dict(candidate.flags))


def _statuses(sweep: Sweep) -> dict[tuple[str, ...], Result]:
    """By device name, since hiding a device renumbers the others."""
    names = {device.id: device.name for device in sweep.devices}
    return {(names[result.device], *result.subject[1:]): result for result in sweep.results}


def _keeping_faults(before: Sweep, after: Sweep) -> Sweep:
    """A route that a repair takes out of torch's reach is not mended; its replacement must stay."""
    old = _statuses(before)
    names = {device.id: device.name for device in after.devices}

    def merged(result: Result) -> Result:
        earlier = old.get((names[result.device], *result.subject[1:]))
        hidden = result.status == "unsupported" and earlier and earlier.status in FAULTS
        return earlier if hidden and earlier and earlier.device == result.device else result

    return Sweep(after.devices, tuple(map(merged, after.results)))


def _verdict(before: Sweep, after: Sweep) -> str | None:
    """Why the repair must not be kept, if there is a reason."""
    old = _statuses(before)
    for subject, result in _statuses(after).items():
        earlier = old.get(subject)
        if result.status in BROKEN and earlier is not None and earlier.status in ("ok", "slow"):
            return f"it broke {result.op} on {route_words(result.op, result.route)}"
    return None


def _name(result: Result) -> str:
    return f"{result.op} on {route_words(result.op, result.route)}"


def search(
    environment: Environment,
    found: Sweep,
    bench: Bench,
    users_variables: Mapping[str, str],
    without: Collection[str] = (),
    miopen_databases: Path | None = None,
) -> tuple[tuple[Trial, ...], Sweep | None]:
    """The trials, and the results under those that were kept."""
    trials: list[Trial] = []
    setup, current = Setup(), found
    for candidate in candidates():
        if candidate.id in without or environment.runtime not in candidate.runtimes:
            continue
        targets = _targets(candidate, current.results)
        change = _setup(candidate, environment, miopen_databases) if targets else None
        if change is None:
            continue
        # A variable that the user has set wins over ours.
        free = {name: value for name, value in change.variables.items() if name not in users_variables}
        if change.variables and not free.keys() - {"MIOPEN_USER_DB_PATH"}:
            continue
        change = Setup(free, change.preload, change.flags)
        target = min(targets, key=lambda each: (each.inferred, each.op not in ("matmul", "conv2d")))
        trial_setup = setup.plus(change)
        after = bench.sweep(trial_setup) if bench.retry(trial_setup, target) else None
        objection = f"it did not mend {_name(target)}" if after is None else _verdict(current, after)
        if after is not None and objection is None:
            now = {subject[1:] for subject, result in _statuses(after).items() if result.status == "ok"}
            if not any(each.subject[1:] in now for each in targets):
                objection = f"it did not mend {_name(target)} for good"
            else:
                setup, current = trial_setup, _keeping_faults(current, after)
        trials.append(
            Trial(candidate.id, change, objection is None, objection or f"it mends {_name(target)}")
        )
    return tuple(trials), None if current is found else current
