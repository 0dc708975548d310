"""The parent's end: start a child with this interpreter, talk to it, and end its whole tree."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from xcompat.process.descriptors import above_standard_streams
from xcompat.process.output import Output
from xcompat.process.protocol import Exited, Packed, pack, unpack
from xcompat.variables import Origin

_LONGEST_MESSAGE = 1 << 24
# The import path travels on stdin: embedded Python ignores PYTHONPATH, and command lines are short.
# xcompat's own folder is on it only for a moment, since it may hold another Python's packages.
_BOOTSTRAP = (
    "import sys;sys.path[:]=[d for d in sys.path if d];import json;"
    "a=json.loads(sys.stdin.buffer.raw.readline());sys.path.insert(0,a.pop());import xcompat;sys.path[:]=a.pop();"
    "from xcompat.process.channel import main;main(*a)"
)


class Child:
    """Runs `serve(channel)` of the module `entry`, with the app's environment and import path.

    `changes` edits the environment; None removes a variable. When the process ends, `receive`
    gives `Exited(code, gone=True)`.
    """

    def __init__(
        self, entry: str, changes: Mapping[str, str | None] | None = None, origin: Origin | None = None
    ) -> None:
        origin = origin or Origin()
        token = f"@xc{os.urandom(8).hex()}"
        self.output = Output(token)
        self._messages: queue.SimpleQueue[Packed] = queue.SimpleQueue()
        # The child must meet the stack as it is, even where a hook calls configure() at start-up.
        merged = {**origin.environment, **(changes or {}), "XCOMPAT_DISABLE": "1"}
        environment = {name: value for name, value in merged.items() if value is not None}
        command = [sys.executable, *(["-s"] if sys.flags.no_user_site else []), "-c", _BOOTSTRAP]
        pipe, lifeline = subprocess.PIPE, -1
        if sys.platform == "win32":
            from xcompat.process.windows import JobObject

            self._process = subprocess.Popen(
                command, 0, None, pipe, pipe, pipe, env=environment, creationflags=subprocess.CREATE_NO_WINDOW
            )
            self._job_object = JobObject(self._process.pid)
        else:
            lifeline, held = map(above_standard_streams, os.pipe())
            self._lifeline = os.fdopen(held, "wb")
            try:
                self._process = subprocess.Popen(
                    command, 0, None, pipe, pipe, pipe, env=environment, pass_fds=[lifeline],
                    start_new_session=True,
                )  # fmt: skip
            finally:
                os.close(lifeline)
        threading.Thread(target=self.output.drain, args=[self._process.stderr], daemon=True).start()
        threading.Thread(target=self._listen, args=[self._process.stdout, token], daemon=True).start()
        self._write(
            json.dumps([entry, token, lifeline, origin.import_path, str(Path(__file__).parents[2])]) + "\n"
        )

    def _listen(self, stream: IO[bytes], token: str) -> None:
        prefix = token.encode()
        with stream, open(stream.fileno(), "rb", closefd=False) as lines:
            while line := lines.readline(_LONGEST_MESSAGE):
                if line.startswith(prefix):
                    with contextlib.suppress(ValueError):
                        self._messages.put(json.loads(line[len(prefix) :]))
        code = self._process.wait()
        self.output.ended.wait(1)
        self._messages.put(pack(Exited(code, gone=True)))

    def _write(self, text: str) -> None:
        assert self._process.stdin is not None
        data = text.encode()
        with contextlib.suppress(OSError, ValueError):  # A dead child is reported by receive().
            while data:
                data = data[self._process.stdin.write(data) :]

    def send(self, message: object) -> None:
        self._write(f"\n{json.dumps(pack(message))}\n")

    def receive(self, timeout: float) -> object:
        """The next message, or None after `timeout` seconds."""
        try:
            return unpack(self._messages.get(timeout=max(timeout, 0)))
        except queue.Empty:
            return None

    def page_faults(self, pid: int) -> int:
        """A count that grows while a compiler works and stands still while a process spins or sleeps."""
        if sys.platform == "win32":
            return self._job_object.page_faults()
        try:
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            return 0
        return sum(map(int, fields[7:11]))

    def close(self) -> None:
        if sys.platform == "win32":
            self._job_object.end()
            self._process.kill()
        elif not self._lifeline.closed:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._lifeline.close()
        assert self._process.stdin is not None
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in a driver, it cannot be reaped.
            self._process.wait(5)

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
