"""Runs tasks in a worker and outlives it."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from xcompat.detection.model import Environment
from xcompat.errors import XcompatError
from xcompat.process.channel import Message
from xcompat.process.child import Child
from xcompat.process.exits import describe_exit, was_killed
from xcompat.text import shorten

START_SECONDS = 180.0
"""For importing torch, which a virus scanner can slow to minutes."""
_DEVICE_START_SECONDS = 30.0
_LONGEST_COMPILE_SECONDS = 3600.0
_BUSY_PAGE_FAULTS = 200
_TICK_SECONDS = 0.25
_Self = TypeVar("_Self", bound="Supervisor")


class Task(NamedTuple):
    module: str
    arguments: Mapping[str, Any]


def _cause(verdict: Message) -> str:
    """Python's last exception, or else how the process ended and the first thing that it said."""
    stderr = verdict.get("stderr", "")
    if raised := re.findall(r"^[\w.]*(?:Error|Exception):\s+\S.*", stderr, re.MULTILINE):
        return shorten(raised[-1], 400)
    return shorten(": ".join([verdict["detail"], *stderr.strip().splitlines()[:1]]), 400)


class StartFailed(XcompatError):
    """The worker died or hung before it could take a task. `environment` may hold findings that say why."""

    def __init__(self, verdict: Message, environment: Environment | None = None) -> None:
        super().__init__(verdict, environment)
        self.verdict, self.environment, self.cause = verdict, environment, _cause(verdict)

    def __str__(self) -> str:
        findings = self.environment.findings if self.environment else ()
        cause = self.cause.rstrip(".")
        words = [f"{finding.problem} {finding.fix}" for finding in findings]
        if not any(cause in each for each in words):
            words.insert(0, f"The cause: {cause}.")
        if not findings:
            words.append("`xcompat detect` may say more; for a webui, add `--app FOLDER`.")
        return " ".join(["The probe could not start.", *words])


class Supervisor:
    """Every reply has a `status`. A task that ends the worker gets 'crash', 'hang' or 'inconclusive'."""

    def __init__(
        self,
        entry: str,
        timeout: float,
        variables: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
        on_compiling: Callable[[float], None] | None = None,
    ) -> None:
        self.timeout = timeout
        self.opening: Sequence[Task] = ()
        """Run at the start of each life, before any other task."""
        self.compiles = False
        """Whether this stack may compile for minutes without a word."""
        self._entry, self._variables, self._preload = entry, variables, list(preload)
        self._on_compiling = on_compiling
        self._ids = itertools.count()
        self._hello: Message | None = None
        self._pid: int | None = None
        self._opened: Sequence[Task] | None = None
        self._background: dict[int, Message | None] = {}
        self._closed, self._spawning = False, threading.Lock()
        self._child: Child | None = None
        self._spawn()

    @property
    def start_timeout(self) -> float:
        """For starting a GPU, which is not one of the cases that `timeout` limits."""
        return max(_DEVICE_START_SECONDS, self.timeout)

    def _spawn(self) -> None:
        with self._spawning:  # Another thread may be closing this supervisor.
            if self._closed:
                raise XcompatError("The probe has ended.")
            try:
                self._child = Child(self._entry, self._variables)
            except OSError as error:
                raise StartFailed({"detail": f"Python cannot be started again ({error})"}) from None
            self._child.send({"preload": self._preload})

    def hello(self) -> Message:
        """Wait until the worker has finished its imports."""
        while self._pid is None:
            if self._child is None:
                self._spawn()
            message = self._await(
                lambda each: each["type"] in ("hello", "born"), max(START_SECONDS, self.timeout)
            )
            if message.get("type") == "hello":
                self._hello = message
            elif message.get("type") == "born":
                self._pid, self._opened = message["pid"], None
            else:
                self._forget_life(whole=True)
                raise StartFailed(message)
        assert self._hello is not None
        return self._hello

    def open(self) -> Message:
        """Bring a worker to life and run `opening`. Returns the first reply that is not 'ok', if any."""
        self.hello()
        if self._opened != self.opening:
            for task in self.opening:
                reply = self._run(task, self.start_timeout)
                if reply["status"] != "ok":
                    self.restart()
                    return reply | {"at_start": True}
            self._opened = self.opening
        return {"status": "ok"}

    def run(self, task: Task, timeout: float | None = None) -> Message:
        opened = self.open()
        if opened["status"] != "ok":
            return opened
        shared = any(each is None or each.get("dead") for each in self._background.values())
        reply = self._run(task, timeout or self.timeout)
        if shared and (self._pid is None or reply.get("dead")):
            self.restart()  # It may have been another task's doing.
            return self.run(task, timeout)
        if reply.get("dead"):
            self.restart()
        return reply

    def begin(self, task: Task) -> int | None:
        """Start a task beside the others. `collect` takes the ticket."""
        if self.open()["status"] != "ok":
            return None
        ticket = self._send(task, background=True)
        self._background[ticket] = None
        return ticket

    def collect(self, ticket: int | None) -> Message | None:
        """None if the worker died first, which blames no one."""
        if ticket not in self._background:
            return None
        assert ticket is not None
        if self._background[ticket] is None:
            self._await(lambda each: each.get("id") == ticket, self.timeout)
        reply = self._background.pop(ticket, None)
        if reply is not None and reply.get("dead"):
            self.restart()
        return reply

    def _send(self, task: Task, background: bool) -> int:
        assert self._child is not None
        ticket = next(self._ids)
        self._child.send({"id": ticket, "pid": self._pid, "background": background, **task._asdict()})
        return ticket

    def _run(self, task: Task, timeout: float) -> Message:
        ticket = self._send(task, background=False)
        message = self._await(lambda each: each.get("id") == ticket, timeout)
        reply: Message = message.get("reply", message)
        if "exception" in reply:
            raise XcompatError(f"The probe's worker failed; please report this:\n{reply['exception']}")
        if reply["status"] not in ("ok", "unsupported") and self._child and "stderr" not in reply:
            reply["stderr"] = self._child.output.text()
        return reply

    def _await(self, wanted: Callable[[Message], bool], timeout: float) -> Message:
        """The wanted message, or a verdict on the worker's death."""
        child, phase = self._child, None
        assert child is not None
        waited = window_start = 0.0
        faults: int | None = None
        while True:
            message = child.receive(_TICK_SECONDS)  # Short waits let Ctrl-C through on Windows.
            if message is not None:
                if message.get("id") in self._background:
                    self._background[message["id"]] = message["reply"]
                if wanted(message):
                    return message
                if message["type"] in ("exited", "gone"):
                    return self._death(message, phase)
                phase = message.get("phase", phase)
                continue
            waited += (
                _TICK_SECONDS  # Not the clock, which runs on while the machine sleeps or the job is stopped.
            )
            if faults is None:
                faults = child.page_faults(self._pid or 0)
            may_compile = self.compiles or child.output.mentions_compiling
            if may_compile and self._on_compiling and waited > 5:
                self._on_compiling(waited)
            if waited - window_start < timeout:
                continue
            before, faults, window_start = faults, child.page_faults(self._pid or 0), waited
            compiling = may_compile and faults - before > _BUSY_PAGE_FAULTS
            if not compiling or waited > _LONGEST_COMPILE_SECONDS:
                stderr = child.output.text()
                self.restart()
                status = "inconclusive" if compiling or phase == "reference" else "hang"
                detail = (
                    f"still compiling after {waited:.0f} s"
                    if compiling
                    else f"no answer within {timeout:g} s"
                )
                return {"status": status, "detail": detail, "stderr": stderr, "ended": True}

    def _death(self, message: Message, phase: str | None) -> Message:
        assert self._child is not None
        self._child.output.ended.wait(2)
        stderr, code = self._child.output.text(), message["code"]
        self._forget_life(whole=message["type"] == "gone")
        # An allocation that fails inside ZLUDA's cuDNN also ends in an abort.
        blameless = was_killed(code) or phase == "reference" or "[ZLUDA] MIOpen failed: 4" in stderr
        status = "inconclusive" if blameless else "crash"
        return {
            "status": status,
            "detail": f"the process {describe_exit(code)}",
            "stderr": stderr,
            "ended": True,
        }

    def _forget_life(self, whole: bool) -> None:
        self._pid = None
        self._background = {
            ticket: reply
            for ticket, reply in self._background.items()
            if reply is not None and not reply.get("dead")
        }
        if (child := self._child) is not None:
            child.output.ended.clear()
            if whole:
                self._child = None
                child.close()

    def restart(self) -> None:
        """End the worker's current life; the next task gets a fresh one."""
        message: Message | None = None
        if self._pid is not None and self._child is not None and sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
            deadline = time.monotonic() + 10
            while message := self._child.receive(deadline - time.monotonic()):
                if message["type"] in ("exited", "gone"):
                    self._child.output.ended.wait(2)
                    break
        elif self._pid is None and self._hello is not None and self._child is not None:
            return
        self._forget_life(whole=message is None or message["type"] == "gone")

    def close(self) -> None:
        with self._spawning:
            self._closed = True
        self._forget_life(whole=True)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
