"""The child's end: a private message channel, and a death that leaves nothing behind."""

import contextlib
import importlib
import json
import os
import signal
import sys
import threading

from xcompat.process.protocol import Packed, pack, unpack


class Channel:
    """JSON lines to and from the parent, on descriptors that libraries do not print to."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()
        self._incoming, self._outgoing = open(os.dup(0), "rb", closefd=False), os.dup(1)  # noqa: SIM115
        self._sending = threading.Lock()
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
        os.dup2(2, 1)

    def send(self, message: Packed) -> None:
        data = b"\n" + self._token + json.dumps(message).encode() + b"\n"
        with self._sending:
            while data:
                data = data[os.write(self._outgoing, data) :]

    def receive(self) -> Packed | None:
        """The next message, or None once the parent has gone."""
        for line in self._incoming:
            with contextlib.suppress(ValueError):  # A killed sibling may have read half of a line.
                return dict(json.loads(line))
        return None

    def tell(self, message: object) -> None:
        self.send(pack(message))

    def hear(self) -> object:
        return (packed := self.receive()) and unpack(packed)

    def mark_output(self, boundary: str) -> None:
        """Put a boundary into stderr: 'B' where a task begins, 'E' where a process has ended."""
        os.write(2, self._token + boundary.encode())


def _die_with_parent(lifeline: int) -> None:
    if sys.platform != "win32":
        # A process, not a thread: a kernel that hangs may hold the interpreter's lock.
        if os.fork() == 0:
            for descriptor in (0, 1, 2):
                os.close(descriptor)
            os.read(lifeline, 1)
            os.killpg(0, signal.SIGKILL)
        os.close(lifeline)


def _crash_quietly() -> None:
    if sys.platform == "win32":
        from xcompat.process.windows import silence_crash_dialogs

        silence_crash_dialogs()
    else:
        import resource

        # A limit of 1 also stops dumps that are piped to a crash reporter, which 0 does not.
        hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
        resource.setrlimit(resource.RLIMIT_CORE, (1 if hard else 0, hard))


def main(entry: str, token: str, lifeline: int) -> None:
    _die_with_parent(lifeline)
    _crash_quietly()
    importlib.import_module(entry).serve(Channel(token))
    os._exit(0)  # GPU libraries are known to hang in their exit handlers.
