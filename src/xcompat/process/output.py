"""What a child printed, bounded however much it prints."""

import threading
from typing import IO

_HEAD_BYTES, _TAIL_BYTES = 3000, 1000
_COMPILING = b"Compilation is in progress"


class Output:
    """Keeps the head of the current task's stderr, where the cause is, and a little of the tail."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()
        self._head = self._tail = b""
        self._skipped = False
        self.mentions_compiling = False
        self.ended = threading.Event()

    def drain(self, stream: IO[bytes]) -> None:
        held = b""
        with stream:
            while chunk := stream.read(1 << 16):
                held = self._take(held + chunk)
        self._keep(held)
        self.ended.set()

    def _take(self, data: bytes) -> bytes:
        """Keep `data`, and return the end of it if that may be the start of a boundary."""
        size = len(self._token)
        while 0 <= (start := data.find(self._token)) < len(data) - size:
            self._keep(data[:start])
            if data[start + size : start + size + 1] == b"B":
                self._head = self._tail = b""
                self._skipped = self.mentions_compiling = False
            else:
                self.ended.set()
            data = data[start + size + 1 :]
        start = data.rfind(self._token[:1], -size)
        cut = start if start >= 0 and self._token.startswith(data[start:]) else len(data)
        self._keep(data[:cut])
        return data[cut:]

    def _keep(self, data: bytes) -> None:
        before = self._tail or self._head  # A read may end in the middle of the phrase.
        self.mentions_compiling |= _COMPILING in before[-len(_COMPILING) :] + data
        room = _HEAD_BYTES - len(self._head)
        self._head += data[:room]
        tail = self._tail + data[room:]
        self._skipped |= len(tail) > _TAIL_BYTES
        self._tail = tail[-_TAIL_BYTES:]

    def text(self) -> str:
        gap = b"\n[...]\n" if self._skipped else b""
        kept = (self._head + gap + self._tail).replace(b"\0", b"")
        return kept.decode("utf-8", "replace").replace("\r\n", "\n").strip()
