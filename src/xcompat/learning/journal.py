"""What a process leaves on disk if it dies: the calls in flight, and faulthandler's record.

A journal is JSON lines with faulthandler's plain text between them. Its process keeps it locked, and
deletes it on a normal exit. Nothing is synced: the page cache outlives a crash, and a power cut has
nothing to teach.
"""

import atexit
import contextlib
import faulthandler
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from xcompat.calls import Call
from xcompat.errors import UsageError
from xcompat.learning import exit_watcher
from xcompat.process.descriptors import above_standard_streams
from xcompat.records import to_json
from xcompat.text import WARNING, say
from xcompat.variables import DEFAULT_TIMEOUT, case_timeout

SUFFIX = ".journal"
OPEN_FLAGS = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)
_RESTART_AT_BYTES = 1 << 20
_REMEMBERED_LINES = 4096
_HANG = b'{"hang": true}\n'


class _Flight(NamedTuple):
    thread: int
    call: Call
    line: bytes


def try_lock(descriptor: int) -> bool:
    """Take a lock that ends with this process. Unlike filelock's, forked children do not keep it alive."""
    try:
        if sys.platform == "win32":
            import msvcrt

            os.lseek(descriptor, 1 << 30, os.SEEK_SET)  # Windows bars others from the locked bytes.
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            os.lseek(descriptor, 0, os.SEEK_SET)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


class Journal:
    """The observer that `configure()` tells of calls. `recorded` runs if a recording ends without a crash."""

    def __init__(self, folder: Path, app: str, run: str | None, recorded: Callable[[], None] | None) -> None:
        self._folder, self._app, self._run, self._recorded = folder, app, run, recorded
        self._app_had_faulthandler = faulthandler.is_enabled()
        self._descriptor: int | None = None
        self._lock = threading.RLock()
        self._in_flight: list[_Flight] = []
        self._lines: dict[int, tuple[Call, bytes]] = {}
        self._hanging: _Flight | None = None
        self._watchdog_pid = 0
        self._saw_calls = self._forked = False
        self._open()
        atexit.register(self.close)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._leave_to_parent)

    def _open(self) -> None:
        self.path = self._folder / f"{self._app}-{os.getpid()}-{os.urandom(4).hex()}{SUFFIX}"
        self._descriptor = above_standard_streams(
            os.open(self.path, OPEN_FLAGS | os.O_CREAT | os.O_EXCL, 0o600)
        )
        try_lock(self._descriptor)
        header = {"pid": os.getpid(), "run": self._run, "recording": bool(self._recorded)}
        self._header = json.dumps(header).encode() + b"\n"
        try:
            self._size = os.write(self._descriptor, self._header)
        except OSError:  # A full disk. Each start would leave one more empty journal.
            os.close(self._descriptor)
            self._descriptor = None
            self.path.unlink()
            raise
        faulthandler.enable(self._descriptor, all_threads=False)
        self._lifeline = exit_watcher.start(self.path)

    def _write(self, line: bytes) -> None:
        if self._descriptor is None:
            return
        with contextlib.suppress(OSError):  # A full disk must not stop the app.
            if self._size > _RESTART_AT_BYTES:
                os.ftruncate(self._descriptor, 0)
                line = (
                    self._header
                    + b"".join(each.line for each in self._in_flight)
                    + _HANG * bool(self._hanging)
                    + line
                )
                self._size = 0
            self._size += os.write(self._descriptor, line)

    def begin(self, call: Call, route: str) -> None:
        if len(self._lines) > _REMEMBERED_LINES:
            self._lines.clear()
        known = self._lines.get(id(call)) or (call, json.dumps({"begin": to_json(call)}).encode() + b"\n")
        self._lines[id(call)] = known
        with self._lock:
            if self._forked:
                self._forked = False
                with contextlib.suppress(OSError):
                    self._open()
            if self._descriptor is not None:  # The app may have pointed it elsewhere since.
                faulthandler.enable(self._descriptor, all_threads=False)
            self._write(known[1])
            self._in_flight.append(_Flight(threading.get_ident(), *known))
            self._saw_calls = True
            if self._watchdog_pid != os.getpid():
                self._watchdog_pid = os.getpid()
                with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                    threading.Thread(target=self._name_hangs, name="xcompat", daemon=True).start()

    def _name_hangs(self) -> None:
        timeout, named = DEFAULT_TIMEOUT, set()
        with contextlib.suppress(UsageError):
            timeout = case_timeout()
        watched, waited = None, 0.0  # Not by the clock, which runs on in a sleeping machine.
        while self._descriptor is not None:
            time.sleep(timeout / 8)
            with self._lock:
                latest = next(reversed(self._in_flight), None)
                watched, waited = latest, waited + timeout / 8 if latest is watched else 0.0
                if latest is None or waited < timeout or self._hanging:
                    continue
                self._hanging = latest
                self._write(_HANG)
            if latest.call.op not in named:
                named.add(latest.call.op)
                place = f" in {latest.call.module}" * bool(latest.call.module)
                say(
                    f"{latest.call.describe()}{place} has been running for {timeout:g} seconds. It may be compiling. "
                    "If it never ends, close the app and start it again: xcompat will then look for a way around it.",
                    WARNING,
                )

    def end(self, call: Call) -> None:
        thread = threading.get_ident()
        with self._lock:
            for index in reversed(range(len(self._in_flight))):
                if self._in_flight[index][:2] == (thread, call):
                    if self._hanging and isinstance(sys.exc_info()[1], KeyboardInterrupt):
                        return  # The user gave up on it.
                    if self._in_flight[index] is self._hanging:
                        self._hanging = None
                        self._write(b'{"hang": false}\n')
                    self._write(b'{"end": %d}\n' % index)
                    del self._in_flight[index]
                    return

    def _release(self) -> bool:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is None:
            return False
        if self._app_had_faulthandler:
            faulthandler.enable(2, all_threads=False)
        else:
            faulthandler.disable()
        os.close(descriptor)
        return True

    def _leave_to_parent(self) -> None:
        """A forked child starts its own journal, if it ever makes a call."""
        self._lock, self._in_flight, self._saw_calls = threading.RLock(), [], False
        self._hanging = None
        if self._release():
            self._forked = True
            if self._lifeline is not None:
                os.close(self._lifeline)

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._hanging:
                return
            if self._descriptor is not None:
                os.ftruncate(self._descriptor, 0)
            if self._release():
                if self._recorded and self._saw_calls:
                    self._recorded()
                self.path.unlink()
