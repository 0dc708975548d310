"""Copies the app's error output to where it was going, and keeps the end of it in two files.

It is a process of its own, so that what the app leaves running can still print after `xcompat run` has
ended. This file runs as a script, with the standard library alone.
"""

from __future__ import annotations

import contextlib
import os
import sys

KEPT_BYTES = 1 << 18


def _relay(log: str) -> None:
    size = 0
    while chunk := os.read(0, 1 << 16):
        with contextlib.suppress(OSError):
            if size > KEPT_BYTES:
                os.replace(log, f"{log}.older")
                size = 0
            with open(log, "ab") as file:
                size += file.write(chunk)
        while chunk:
            try:
                chunk = chunk[os.write(1, chunk) :]
            except BlockingIOError:  # Another program has made the shared terminal non-blocking.
                import select

                select.select([], [1], [])


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # A pseudo-terminal ends with an error, not with an empty read.
        _relay(sys.argv[1])
