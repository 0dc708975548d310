"""Synthetic reports for the pure stages. No machine produced them."""

import fnmatch

from xcompat.detection.model import Device, Environment, TorchBuild
from xcompat.ops import DTYPES, OPS, routes_of
from xcompat.probing.results import Report, Result
from xcompat.store import reports

CPU = Device("Synthetic CPU", "cpu", "cpu", "x86_64")
NVIDIA = Device("Synthetic NVIDIA", "cuda", "cuda:0", "sm_90")
RADEON = Device("Synthetic Radeon", "rocm", "cuda:0", "gfx1100")


def results(statuses=None, devices=(NVIDIA,)):
    """All is 'ok' but for `statuses`, whose keys are patterns for 'op route dtype device'."""

    def status(*words):
        matches = [
            value
            for pattern, value in (statuses or {}).items()
            if all(map(fnmatch.fnmatchcase, words, pattern.split()))
        ]
        return matches[-1] if matches else "ok"

    return tuple(
        Result(op, route.name, dtype, status(op, route.name, dtype, device.id), device.id)
        for device in devices
        for op in OPS
        for dtype in DTYPES
        for route in routes_of(op, device.runtime)
        if route.is_usual
    )


def report(statuses=None, devices=(NVIDIA,), torch="2.11.0", unprobed=(), **fields):
    machine = Environment(devices[0].runtime, "linux", "3.11", TorchBuild(torch), None, (*devices, *unprobed))
    return Report(machine, results(statuses, devices), **fields)


def plant(planted, device=None, without=frozenset()):
    """Store a report as if this process's stack had been probed."""
    assert reports.store(reports.report_name(reports.stack_key(), device, without), planted)
