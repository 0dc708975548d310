"""The workloads as one app, for `xcompat tune -- python -m benchmarks.app small|full GATE WORKLOAD...`.

When done it creates the file GATE and waits until that is removed. So several stacks can record their
calls together, and still be tuned one at a time.
"""

from __future__ import annotations

import sys
import time
import traceback
from pathlib import Path

import torch

from benchmarks import workloads


@torch.no_grad()
def _run(name: str, small: bool) -> None:
    workload = workloads.build(name, small)
    # A spread of the lengths: all of them would cost half a minute of cuDNN's planning.
    for call in workload.series[::-8] or [workload.call] * 2:
        call()


def main(size: str, gate: str, *names: str) -> None:
    for name in names:
        try:
            _run(name, size == "small")
        except Exception:
            traceback.print_exc(limit=-4)
        torch.cuda.empty_cache()
    Path(gate).touch()
    while Path(gate).exists():
        time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
