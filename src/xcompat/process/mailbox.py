"""Records from an app's processes to the command that started it. They may hold secrets, so no file does."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
from multiprocessing.connection import Client, Listener
from typing import Any

from xcompat.records import Record, from_json, to_json


def _address(folder: str) -> str:
    return rf"\\.\pipe\{os.path.basename(folder)}" if sys.platform == "win32" else f"{folder}/mail"


def post(folder: str, record: object) -> None:
    """Replaces this process's last record of the same class. It is lost if nobody listens."""
    with contextlib.suppress(OSError), Client(_address(folder)) as connection:
        connection.send_bytes(json.dumps([type(record).__name__, os.getpid(), to_json(record)]).encode())
        connection.poll(5)  # Until it is taken, since this process may be about to crash.


class Mailbox:
    def __init__(self) -> None:
        self._records: dict[str, dict[int, Any]] = {}
        self._listener: Listener | None = None

    def listen(self, private_folder: str) -> None:
        with contextlib.suppress(OSError):
            self._listener = Listener(_address(private_folder))
            threading.Thread(target=self._collect, daemon=True).start()

    def _collect(self) -> None:
        while listener := self._listener:
            with contextlib.suppress(OSError, EOFError, ValueError), listener.accept() as connection:
                kind, pid, record = json.loads(connection.recv_bytes())
                self._records.setdefault(kind, {})[pid] = record

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            with contextlib.suppress(OSError), listener:
                Client(listener.address).close()  # Wakes the thread.

    def latest(self, kind: type[Record]) -> dict[int, Record]:
        """By process id."""
        return {
            pid: from_json(kind, each) for pid, each in dict(self._records.get(kind.__name__, {})).items()
        }
