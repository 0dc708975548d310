"""Copies the app's error output to where it was going, and to `xcompat run`, which reads this process's stderr.

It is a process of its own, so that what the app leaves running can still print after `xcompat run` has
ended. This file runs as a script, with the standard library alone.
"""

from __future__ import annotations

import contextlib
import os
import select


def _relay() -> None:
    while chunk := os.read(0, 1 << 16):
        with contextlib.suppress(OSError):
            os.write(2, chunk)
        while chunk:
            try:
                chunk = chunk[os.write(1, chunk) :]
            except BlockingIOError:  # Another program has made the shared terminal non-blocking.
                select.select([], [1], [])


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # A pseudo-terminal ends with an error, not with an empty read.
        _relay()
