"""Run Python as an app would, and see which processes are left."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import pytest

TESTS = str(Path(__file__).parents[1])
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, fork and signals")


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def script(code, **options):
    """What `code` printed. It must succeed."""
    done = python("-c", textwrap.dedent(code), **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def command(*arguments, **options):
    return python("-m", "xcompat", *arguments, **options)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


class Family:
    """The processes that inherit `variables`, whatever session they move to."""

    def __init__(self):
        self._mark = uuid.uuid4().hex
        self.variables = {"FAMILY_MARK": self._mark}

    def alive(self):
        found = []
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if self._mark.encode() in Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(int(pid))
        return found

    def dies_out(self):
        return until(lambda: not self.alive(), 15)
