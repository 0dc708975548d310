"""Faults that depend on the call, known from searches and reports. Each has a guard with the same id."""

from __future__ import annotations

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

from xcompat.detection.model import Device
from xcompat.records import from_json


@dataclass(frozen=True)
class Quirk:
    id: str
    problem: str
    runtimes: tuple[str, ...]
    routes: tuple[str, ...]
    last_seen: str
    """The newest torch known to have it. On a newer one the probe looks again, if that is safe."""
    evidence: str
    since: str = "2.1"
    fixed_in: str | None = None
    architectures: str = ""
    """A prefix, such as 'gfx11'."""
    unsafe: bool = False
    """Its witness may access memory illegally or need gigabytes, so only `--full` runs it."""

    def concerns(self, device: Device) -> bool:
        return device.runtime in self.runtimes and (device.architecture or "").startswith(self.architectures)

    def is_expected_in(self, torch_version: str) -> bool:
        fixed = self.fixed_in is not None and release(torch_version) >= release(self.fixed_in)
        return release(self.since) <= release(torch_version) and not fixed

    def deserves_a_look(self, torch_version: str) -> bool:
        newer = release(torch_version) > release(self.last_seen)
        return newer and not self.unsafe and self.is_expected_in(torch_version)


def release(version: str) -> tuple[int, ...]:
    """Major and minor. Vendors' builds, such as 2.9.0a0+rocmsdk20260116, count as their release."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@functools.cache
def quirks() -> tuple[Quirk, ...]:
    return tuple(
        from_json(Quirk, each) for each in json.loads(Path(__file__).with_suffix(".json").read_bytes())
    )
