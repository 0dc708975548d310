"""A torch-free worker for the supervisor's tests. Its tasks really abort, hang and flood."""

import atexit
import ctypes
import faulthandler
import json
import mmap
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from xcompat.probing.supervisor import Hello, Reply, Task
from xcompat.process.protocol import Answer, pack
from xcompat.process.server import note, serve_tasks

_context = {"dead": False}


@dataclass(frozen=True)
class Done(Reply):
    pid: int | None = None


@dataclass(frozen=True)
class Act(Task[Done]):
    module = __name__
    act: str
    says: str = ""
    phase: str | None = None
    after: float = 0.0
    tell: str | None = None


def serve(channel):
    channel.hear()
    if act := os.environ.get("AT_IMPORT"):
        run(Act(act))
    channel.tell(Hello())
    serve_tasks(channel, may_fork=not os.environ.get("NO_FORK"))


def _flood():
    for _ in range(500):
        os.write(1, f"{json.dumps(pack(Answer(0, pack(Reply('wrong')))))}\n".encode() * 50)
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


def run(task):
    sys.stderr.write(task.says)
    sys.stderr.flush()
    if task.phase:
        note(task.phase)
    if task.tell:
        Path(task.tell).touch()
    time.sleep(task.after)
    _ACTS[task.act]()
    if _context["dead"]:
        return Done("error", "an illegal memory access", context_lost=True)
    return Done(pid=os.getpid())
