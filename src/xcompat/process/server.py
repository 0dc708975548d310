"""Serve tasks in a process that may die, and be back quickly when it does."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

from xcompat.process.channel import Channel, Message

_BACKGROUND_THREADS = 4
_current = threading.local()


def note(phase: str) -> None:
    """Tell the parent how far the running task is, in case it never returns."""
    if getattr(_current, "channel", None) is not None:
        _current.channel.send({"type": "phase", "phase": phase})


def _perform(channel: Channel, task: Message) -> None:
    try:
        reply = importlib.import_module(task["module"]).run(**task["arguments"])
    except Exception:
        reply = {"exception": traceback.format_exc()}
    channel.send({"type": "reply", "id": task["id"], "reply": reply})


def _live(channel: Channel) -> None:
    _current.channel = channel
    channel.send({"type": "born", "pid": os.getpid()})
    background = ThreadPoolExecutor(_BACKGROUND_THREADS)
    while (task := channel.receive()) is not None:
        if task["pid"] != os.getpid():  # Meant for a predecessor.
            continue
        if task["background"]:
            background.submit(_perform, channel, task)
        else:
            channel.mark_output("B")
            _perform(channel, task)
    os._exit(0)


def serve_tasks(channel: Channel, may_fork: bool = True) -> None:
    """Where it can, this process only forks, so that a restart skips the imports."""
    if sys.platform != "linux" or not may_fork:
        _live(channel)
    else:
        while True:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Of forking beside a math library's idle threads.
                pid = os.fork()
            if pid == 0:
                with contextlib.suppress(BaseException):
                    _live(channel)
                os._exit(1)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            channel.mark_output("E")
            channel.send({"type": "exited", "code": code})
