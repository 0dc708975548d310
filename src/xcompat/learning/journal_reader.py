"""Read the journals of processes that have ended, and tell a native crash from any other end."""

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from xcompat.calls import Call
from xcompat.learning.journal import OPEN_FLAGS, try_lock
from xcompat.process.exits import describe_exit, is_native_crash, was_killed
from xcompat.records import from_json

HUNG = "hung"
_FATAL_ERRORS = {
    "Aborted": "aborted",
    "Segmentation fault": "accessed invalid memory",
    "Bus error": "accessed invalid memory",
    "Illegal instruction": "ran an instruction that this processor lacks",
    "Floating point exception": "made an arithmetic fault",
    "Floating-point exception": "made an arithmetic fault",
}
_FATAL_ERROR = re.compile(rf"^Fatal Python error: ({'|'.join(_FATAL_ERRORS)})", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_LIBRARY_FILE = re.compile(r"[\\/](torch|xcompat)[\\/]|^<")
_ENDED_BY_TASK_MANAGER = (1, 0xFFFFFFFF)
_LARGEST_JOURNAL = 1 << 23
_WITNESS_SECONDS = 2


@dataclass(frozen=True)
class AbandonedJournal:
    """The journal of a process that ended without closing it."""

    pid: int = 0
    run: str | None = None
    """The folder of the `xcompat run` that it ran under."""
    recording: bool = False
    saw_calls: bool = False
    calls: tuple[Call, ...] = ()
    """In flight at the end, the latest first."""
    record: str = ""
    """What faulthandler wrote after the last call began or ended."""
    code: int | None = None
    hung: bool = False
    """A call had outlasted the timeout."""

    def crash(self) -> str | None:
        """Completes 'The app ...' if native code ended it. None for a kill, a power cut or an exit."""
        if self.code is not None and is_native_crash(self.code):
            return describe_exit(self.code)
        if self.hung and self.calls and not _FATAL_ERROR.search(self.record):
            return HUNG
        if self.code is not None and was_killed(self.code):
            return None
        if fatal := _FATAL_ERROR.search(self.record):
            return _FATAL_ERRORS[fatal[1]]
        killed = sys.platform == "win32" and self.code in _ENDED_BY_TASK_MANAGER
        if self.calls and self.code and self.code > 0 and not killed:  # Some GPU libraries call exit().
            return describe_exit(self.code)
        return None

    def place(self) -> str | None:
        """The app's own line of code that was running."""
        lines = (
            f"{file} line {n}" for file, n in _FRAME.findall(self.record) if not _LIBRARY_FILE.search(file)
        )
        return next((_ESCAPE.sub(_unescaped, line) for line in lines), None)


def _unescaped(escape: re.Match[str]) -> str:
    """faulthandler writes ASCII only. In a Windows path, a folder such as x86 looks the same, and stays."""
    code = int(escape[0][2:], 16)
    is_letter = 0xC0 <= code <= sys.maxunicode and chr(code).isalpha()
    return chr(code) if is_letter else escape[0]


def parse(text: str) -> AbandonedJournal:
    """Lines that a power cut has torn are skipped."""
    journal = AbandonedJournal()
    calls: list[Call] = []
    record: list[str] = []
    for line in text.splitlines():
        if not line.startswith("{"):
            record.append(line)
            continue
        with contextlib.suppress(ValueError, TypeError, IndexError, RecursionError):
            entry = json.loads(line)
            if "pid" in entry:
                journal = from_json(AbandonedJournal, entry)
            elif "hang" in entry:
                journal = replace(journal, hung=entry["hang"] is True)
            elif "exit" in entry:
                journal = replace(journal, code=int(entry["exit"]))
            else:
                record = []
                if "begin" in entry:
                    calls.append(from_json(Call, entry["begin"]))
                    journal = replace(journal, saw_calls=True)
                else:
                    del calls[entry.get("end")]
    return replace(journal, calls=tuple(reversed(calls)), record="\n".join(record))


def _read(descriptor: int) -> AbandonedJournal:
    os.lseek(descriptor, 0, os.SEEK_SET)
    return parse(os.read(descriptor, _LARGEST_JOURNAL).decode("utf-8", "replace"))


@contextlib.contextmanager
def claim(path: Path, just_ended: str | None = None) -> Iterator[AbandonedJournal | None]:
    """Hold a dead process's journal against other readers. None if it lives, or another reader has it.

    If the process ran under the run `just_ended`, its witness is given time to add the exit code.
    """
    try:
        descriptor = os.open(path, OPEN_FLAGS)
    except OSError:
        yield None
        return
    try:
        # An empty journal may be a moment old, and about to be locked by its process.
        journal = _read(descriptor) if os.fstat(descriptor).st_size and try_lock(descriptor) else None
        if sys.platform == "win32" and just_ended and journal and journal.run == just_ended:
            deadline = time.monotonic() + _WITNESS_SECONDS
            while journal.code is None and time.monotonic() < deadline:
                time.sleep(0.05)
                journal = _read(descriptor)
        yield journal
    finally:
        os.close(descriptor)
