"""Measures xcompat against stock torch and the apps' static policies, on healthy and broken stacks.

Needs Linux, gcc, diffusers and an NVIDIA card with 80 GB, or --small. Progress goes to stderr and
Markdown to stdout.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import stacks, startup, targets
from benchmarks.cells import POLICIES, WORKLOADS, Cell, Key, markdown
from benchmarks.rig import Rig, say
from benchmarks.table import Table

PARTS = ("table", "memory", "kernels", "overhead", "startup")


def _stack(name: str) -> str:
    try:
        return stacks.checked(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number, 1 or more")
    return int(text)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add(
        "--stacks",
        nargs="+",
        type=_stack,
        default=stacks.NAMED,
        help=f"{', '.join(stacks.NAMED)}, or like 11=fail",
    )
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--policies", nargs="+", choices=POLICIES, default=POLICIES[:-2])
    add("--rounds", type=_count, default=5, help="interleaved rounds behind each median (%(default)s)")
    add("--pairs", type=_count, default=30, help="paired rounds behind the overhead (%(default)s)")
    add("--starts", type=_count, default=3, help="starts behind each warm start-up figure (%(default)s)")
    add("--budget", type=_count, default=12, help="seconds of tuning for each stack (%(default)s)")
    add(
        "--quick",
        action="store_true",
        help="fewer policies on broken stacks, and stock's text encoder cut short",
    )
    add("--small", action="store_true", help="toy sizes on the CPU, to try the benchmark itself")
    add("--json", type=Path, help="a file for all the figures, kept current during the run")
    add("--log", type=Path, help="a file for the stderr of the measured processes")
    return parser.parse_args()


def _is_essential(key: Key) -> bool:
    if key.stack == "healthy" or key == Key("12=abort", "text-encoder", "tuned"):
        return True
    return key.policy in ("stock", "comfy-priority", "cudnn-off", "sliced", "xcompat")


def _keys(options: argparse.Namespace) -> list[Key]:
    keys = []
    if "table" in options.parts:
        keys += itertools.starmap(Key, itertools.product(options.stacks, options.workloads, options.policies))
    if options.quick:
        keys = list(filter(_is_essential, keys))
    if "memory" in options.parts:
        keys += targets.MEMORY_KEYS
    if "kernels" in options.parts:
        keys += targets.kernel_keys(options.workloads)
    if "overhead" in options.parts:
        keys += targets.OVERHEAD_KEYS
    return list(dict.fromkeys(keys))


def _save(path: Path | None, cells: dict[Key, Cell], figures: dict[str, Any]) -> None:
    if path:
        rows = [key._asdict() | dataclasses.asdict(cell) for key, cell in cells.items()]
        verdicts = [verdict._asdict() for verdict in targets.judge(cells, figures)]
        path.write_text(json.dumps({**figures, "cells": rows, "targets": verdicts}, indent=1))


def _measure(options: argparse.Namespace, rig: Rig, table: Table) -> None:
    _save(options.json, table.cells, table.facts)
    table.prepare(options.budget)
    if "overhead" in options.parts:
        table.facts["overhead"] = table.overhead(options.pairs)
        say(f"overhead: {table.facts['overhead']}")
    for workload in WORKLOADS:
        table.fill(workload, options.rounds)
        _save(options.json, table.cells, table.facts)
    rig.end_all()
    if "startup" in options.parts:
        table.facts["startup"] = startup.measure(rig, options.starts, options.stacks)
        _save(options.json, table.cells, table.facts)


def main() -> None:
    options = _options()
    with tempfile.TemporaryDirectory(prefix="xcompat-benchmarks-") as folder:
        rig = Rig(Path(folder), options.log or Path(folder, "log"), options.small)
        table = Table(rig, _keys(options), options.quick)
        try:
            _measure(options, rig, table)
        finally:
            rig.end_all()
    if machine := table.facts.get("machine"):
        print(f"{machine['device']}, torch {machine['torch']}, cuDNN {machine['cudnn']}\n")
    if table.cells:
        print(markdown(table.cells), end="\n\n")
    print("| Verdict | Target | Measured |\n| --- | --- | --- |")
    print(*targets.judge(table.cells, table.facts), sep="\n")


if __name__ == "__main__":
    main()
