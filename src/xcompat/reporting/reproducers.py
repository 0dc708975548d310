"""The distinct faults of torch's own kernels in a report, each with a script."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from xcompat.ops import OPS, route_words
from xcompat.probing.results import FAULTS, STATUS_WORDS, Report, Result
from xcompat.reporting.matrix import device_of, is_torchs_own
from xcompat.reporting.scripts import call_for, script
from xcompat.text import capitalized


@dataclass(frozen=True)
class Reproducer:
    title: str
    result: Result
    """The one that the script shows."""
    ops: tuple[str, ...]
    dtypes: tuple[str, ...]
    """With `ops`, all that have this fault."""
    script: str


def _distinct_faults(report: Report) -> Iterator[list[Result]]:
    faults: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in report.results:
        if result.status in FAULTS and is_torchs_own(result, device_of(report, result.device).runtime):
            message = re.sub(r"[\d.]+|'[^']*'", "", result.detail) if result.status == "error" else ""
            faults[OPS[result.op].kind, result.route, result.status, message].append(result)
    # An op that needs a fatal descriptor was not run, but it fails by itself. Other inferences add nothing.
    doomed = {kind for each in report.census if each.status in ("crash", "hang") for kind in each.needed_by}
    for (kind, route, *_), results in faults.items():
        if not all(each.inferred for each in results) or (kind in doomed and route in ("cudnn", "miopen")):
            yield results


def _stack(report: Report, device_name: str) -> str:
    environment = report.environment
    libraries = (environment.library(name) for name in ("cudnn", "miopen", "zluda"))
    versions = [f"{each.name} {each.version}" for each in libraries if each and each.version]
    torch = [f"torch {environment.torch.version}"] if environment.torch else []
    return ", ".join([device_name, environment.os, *torch, *versions])


def reproducers(report: Report) -> list[Reproducer]:
    found = []
    version = report.environment.torch.version if report.environment.torch else ""
    for results in _distinct_faults(report):
        shown = min(results, key=lambda result: (result.inferred, "2d" not in result.op))
        device = device_of(report, shown.device)
        call = call_for(shown, device)
        if call is None:
            continue
        fault = f"on {route_words(shown.op, shown.route)} {STATUS_WORDS[shown.status]}"
        stack = _stack(report, device.name)
        notes = [f"{shown.op} in {shown.dtype} {fault}: {shown.detail}", f"Stack: {stack}"]
        ops = tuple(dict.fromkeys(each.op for each in results))
        dtypes = tuple(dict.fromkeys(each.dtype for each in results))
        title = f"{capitalized(OPS[shown.op].words)} {fault}"
        found.append(Reproducer(title, shown, ops, dtypes, script(shown, call, version, notes)))
    return found
