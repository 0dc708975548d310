"""A small process that sleeps until the app has ended, to do two things that a dead process cannot.

It shows faulthandler's record on the app's stderr, since faulthandler writes to one file only and the
journal has taken that. On Windows it adds the exit code to the journal: a Rust panic ends a process there
without running any handler, and a .bat file drops the code.

This file runs as a script, with the standard library alone.
"""

from __future__ import annotations

import contextlib
import os
import sys


def bare_python(script: str) -> list[str]:
    """The command that runs one of our scripts without site-packages, hooks or a venv's launcher."""
    python = getattr(sys, "_base_executable", "") if sys.platform == "win32" else ""
    return [python if os.path.isfile(python) else sys.executable, "-I", "-S", os.path.abspath(script)]


def start(journal: os.PathLike[str]) -> int | None:
    """Watch this process. On POSIX, returns the descriptor whose closing tells of its end."""
    import subprocess
    import warnings

    from xcompat.process.descriptors import above_standard_streams

    command = [*bare_python(__file__), os.fspath(journal), str(os.getpid())]
    nothing, elsewhere = subprocess.DEVNULL, os.path.dirname(journal)
    with contextlib.suppress(OSError), warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)  # It is meant to outlive us.
        if sys.platform == "win32":
            flags = subprocess.CREATE_NEW_PROCESS_GROUP | (0 if os.isatty(2) else subprocess.CREATE_NO_WINDOW)
            subprocess.Popen(command, stdin=nothing, stdout=nothing, cwd=elsewhere, creationflags=flags)
        else:
            watched, lifeline = map(above_standard_streams, os.pipe())
            with open(watched) as stdin:
                subprocess.run(command, stdin=stdin, stdout=nothing, cwd=elsewhere, start_new_session=True)
            return lifeline
    return None


def _show_record(journal: bytes) -> None:
    record = (b"\n" + journal).rpartition(b"\n{")[2].partition(b"\n")[2]
    with contextlib.suppress(OSError):
        os.write(2, record)


def _watch(path: str, pid: int) -> None:
    if sys.platform == "win32":
        import _winapi

        process = _winapi.OpenProcess(_winapi.SYNCHRONIZE | 0x1000, False, pid)  # Query limited information.
        _winapi.WaitForSingleObject(process, _winapi.INFINITE)
        code = _winapi.GetExitCodeProcess(process)
        with open(path, "r+b") as journal:
            text = journal.read()
            if code > 1:  # faulthandler also records exceptions that the process survived.
                _show_record(text)
            journal.write(b'\n{"exit": %d}\n' % code)
    else:
        with open(path, "rb") as journal:
            if os.fork() == 0:  # An app that waits for all its children must not wait for this one.
                os.read(0, 1)
                _show_record(journal.read())


if __name__ == "__main__":
    with contextlib.suppress(OSError):
        _watch(sys.argv[1], int(sys.argv[2]))
