"""Serve tasks in a process that may die, and be back quickly when it does."""

import contextlib
import importlib
import os
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

from xcompat.process.channel import Channel
from xcompat.process.protocol import Answer, Born, Exited, Order, Phase, pack, unpack

_BACKGROUND_THREADS = 4
_current = threading.local()


def note(phase: str) -> None:
    """Tell the parent how far the running task is, in case it never returns."""
    if getattr(_current, "channel", None) is not None:
        _current.channel.tell(Phase(phase))


def _perform(channel: Channel, order: Order) -> None:
    try:
        answer = Answer(order.id, pack(importlib.import_module(order.module).run(unpack(order.task))))
    except Exception:
        answer = Answer(order.id, traceback=traceback.format_exc())
    channel.tell(answer)


def _live(channel: Channel) -> None:
    _current.channel = channel
    channel.tell(Born(os.getpid()))
    background = ThreadPoolExecutor(_BACKGROUND_THREADS)
    while isinstance(order := channel.hear(), Order):
        if order.pid != os.getpid():  # Meant for a predecessor.
            continue
        if order.background:
            background.submit(_perform, channel, order)
        else:
            channel.mark_output("B")
            _perform(channel, order)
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
            channel.tell(Exited(code))
