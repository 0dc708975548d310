"""What `configure()` costs at an app's start, with an empty cache and with a full one."""

from __future__ import annotations

import statistics
from collections.abc import Collection
from typing import Any

from benchmarks.rig import Rig, say

_BANNED_FROM_THE_START = ("no-forward-engines",)


def measure(rig: Rig, repeats: int, asked: Collection[str]) -> dict[str, Any]:
    def stopwatch(stack: str, order: str) -> dict[str, Any]:
        return rig.answer(stack, "-m", "benchmarks.stopwatch", order, cache="startup")

    rig.finish(rig.start("healthy", "-c", "import torch"))  # So that a cold start is not a cold disk.
    figures: dict[str, Any] = {"cold": {}, "warm": {}}
    for stack in ("healthy", "12=abort", *(each for each in _BANNED_FROM_THE_START if each in asked)):
        if cold := stopwatch(stack, "alone"):
            figures["cold"][stack] = cold["configure"]
            say(f"cold configure() on {stack}: {cold['configure']:.1f} s")
    for stack in figures["cold"]:
        for order in ("before", "after"):
            runs = [stopwatch(stack, order) for _ in range(repeats)]
            if all(runs):
                timed = ("configure", "torch", "routes")
                warm = {name: statistics.median(run[name] for run in runs) for name in timed}
                warm |= {name: max(run[name] for run in runs) for name in ("children", "context")}
                figures["warm"][f"{stack}, {order} import torch"] = warm
                say(f"warm configure() on {stack}, {order} import torch: {warm['configure'] * 1e3:.0f} ms")
    return figures
