"""A torch-free worker for the supervisor's tests. Its tasks really abort, hang and flood."""

import atexit
import ctypes
import faulthandler
import mmap
import os
import signal
import sys
import threading
import time
from pathlib import Path

from xcompat.probing.supervisor import Task
from xcompat.process.server import note, serve_tasks

_context = {"dead": False}


def task(act, **arguments):
    return Task(__name__, {"act": act, **arguments})


def serve(channel):
    channel.receive()
    if act := os.environ.get("AT_IMPORT"):
        run(act)
    channel.send({"type": "hello"})
    serve_tasks(channel, may_fork=not os.environ.get("NO_FORK"))


def _flood():
    for _ in range(500):
        os.write(1, b'{"type": "reply", "id": 0, "reply": {"status": "wrong"}}\n' * 200)
        os.write(2, b"noise\n" * 4000)


def _allocate(seconds):
    """Touch fresh pages, as a compiler does."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with mmap.mmap(-1, 1 << 20) as pages:
            pages.write(bytes(1 << 20))
        time.sleep(0.005)


def _kill_the_context():
    _context["dead"] = True


def _raise():
    raise ImportError("libtorch.so: cannot open shared object file")


_ACTS = {
    "nothing": lambda: None,
    "abort": os.abort,
    "segfault": faulthandler._read_null,
    "exit": lambda: os._exit(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: time.sleep(3600),
    "hang with the lock": lambda: ctypes.PyDLL(None).sleep(3600),
    "spin": lambda: any(iter(bool, True)),
    "flood": _flood,
    "flood for ever": lambda: [_flood() for _ in range(10**6)],
    "compile": lambda: _allocate(1.6),
    "compile for ever": lambda: _allocate(3600),
    "kill the context": _kill_the_context,
    "raise": _raise,
    "hang at exit": lambda: (
        atexit.register(time.sleep, 3600),
        threading.Thread(target=time.sleep, args=[3600]).start(),
    ),
}


def run(act, says="", phase=None, after=0.0, tell=None):
    sys.stderr.write(says)
    sys.stderr.flush()
    if phase:
        note(phase)
    if tell:
        Path(tell).touch()
    time.sleep(after)
    _ACTS[act]()
    if _context["dead"]:
        return {"status": "error", "detail": "an illegal memory access", "dead": True}
    return {"status": "ok", "pid": os.getpid()}
