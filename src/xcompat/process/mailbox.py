"""Records from an app's processes to the command that started it. They may hold secrets, so no file does."""

import contextlib
import json
import os
import sys
import threading
from multiprocessing.connection import Client, Listener

from xcompat.process.protocol import pack, unpack

Mail = dict[tuple[int, type], object]
"""By process id and class, the latest record."""


def _address(folder: str) -> str:
    return rf"\\.\pipe\{os.path.basename(folder)}" if sys.platform == "win32" else f"{folder}/mail"


def post(folder: str, record: object) -> None:
    """It is lost if nobody collects."""
    with contextlib.suppress(OSError), Client(_address(folder)) as connection:
        connection.send_bytes(json.dumps([os.getpid(), pack(record)]).encode())
        connection.poll(5)  # Until it is taken, since this process may be about to crash.


def collect(private_folder: str, mail: Mail) -> Listener:
    """Fill `mail` until the listener is closed. Raises OSError if there can be none."""
    listener = Listener(_address(private_folder))

    def take() -> None:
        with contextlib.suppress(OSError):
            while True:
                with listener.accept() as connection, contextlib.suppress(OSError, EOFError, ValueError):
                    pid, packed = json.loads(connection.recv_bytes())
                    record = unpack(packed)
                    mail[pid, type(record)] = record

    threading.Thread(target=take, daemon=True).start()
    return listener
