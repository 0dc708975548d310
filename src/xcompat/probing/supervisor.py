"""Runs tasks in a worker and outlives it."""

import contextlib
import itertools
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, TypeVar, cast, get_args

from xcompat.detection.model import Environment, Library
from xcompat.errors import XcompatError
from xcompat.probing.results import Reading, Status
from xcompat.process.child import Child
from xcompat.process.exits import describe_exit, was_killed
from xcompat.process.protocol import Answer, Born, Exited, Order, Phase, pack, unpack
from xcompat.records import from_json, to_json
from xcompat.text import shorten
from xcompat.variables import Origin

START_SECONDS = 180.0
"""For importing torch, which a virus scanner can slow to minutes."""
_DEVICE_START_SECONDS = 30.0
_LONGEST_COMPILE_SECONDS = 3600.0
_BUSY_PAGE_FAULTS = 200
_TICK_SECONDS = 0.25
_Self = TypeVar("_Self", bound="Supervisor")


@dataclass(frozen=True)
class Preload:
    """The first message to a worker."""

    paths: tuple[str, ...]


@dataclass(frozen=True)
class Hello:
    """The worker has finished its imports, which loaded `libraries`."""

    libraries: tuple[Library, ...] = ()


@dataclass(frozen=True)
class Reply:
    """The fields that a subclass adds need defaults, since a death answers any task."""

    status: Status = "ok"
    detail: str = ""
    stderr: str = ""
    reading: Reading | None = None
    context_lost: bool = False
    """The worker lives, but its device takes no more work."""
    ended: bool = False
    """The worker died, or was given up on."""
    at_start: bool = False
    """The opening failed, so the task itself never ran."""
    had_room: bool = False
    """The error spoke of memory, though the card had enough."""


AnyReply = TypeVar("AnyReply", bound=Reply)


class Task(Generic[AnyReply]):
    """A frozen dataclass that `run(task)` of `module` answers with an `AnyReply`."""

    module: ClassVar[str]

    def failed(self, verdict: Reply) -> AnyReply:
        (kind,) = get_args(vars(type(self))["__orig_bases__"][0])
        return cast(AnyReply, from_json(kind, to_json(verdict)))


def _cause(verdict: Reply) -> str:
    """Python's last exception, or else how the process ended and the first thing that it said."""
    if raised := re.findall(r"^[\w.]*(?:Error|Exception):\s+\S.*", verdict.stderr, re.MULTILINE):
        return shorten(raised[-1], 400)
    return shorten(": ".join([verdict.detail, *verdict.stderr.strip().splitlines()[:1]]), 400)


class StartFailed(XcompatError):
    """The worker died or hung before it could take a task. `environment` may hold findings that say why."""

    def __init__(self, verdict: Reply, environment: Environment | None = None) -> None:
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
    """A task that ends the worker gets 'crash', 'hang' or 'inconclusive'."""

    def __init__(
        self,
        entry: str,
        timeout: float,
        variables: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
        on_compiling: Callable[[float], None] | None = None,
        origin: Origin | None = None,
    ) -> None:
        self.timeout = timeout
        self.opening: Sequence[Task[Reply]] = ()
        """Run at the start of each life, before any other task."""
        self.compiles = False
        """Whether this stack may compile for minutes without a word."""
        self._entry, self._variables, self._preload = entry, variables, tuple(preload)
        self._on_compiling, self._origin = on_compiling, origin
        self._ids = itertools.count()
        self._hello: Hello | None = None
        self._pid: int | None = None
        self._opened: Sequence[Task[Reply]] | None = None
        self._background: dict[int, Reply | None] = {}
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
                self._child = Child(self._entry, self._variables, self._origin)
            except OSError as error:
                raise StartFailed(Reply("error", f"Python cannot be started again ({error})")) from None
            self._child.send(Preload(self._preload))

    def hello(self) -> Hello:
        """Wait until the worker has finished its imports."""
        while self._pid is None:
            if self._child is None:
                self._spawn()
            message = self._await(None, max(START_SECONDS, self.timeout))
            if isinstance(message, Hello):
                self._hello = message
            elif isinstance(message, Born):
                self._pid, self._opened = message.pid, None
            elif isinstance(message, Reply):
                self._forget_life(whole=True)
                raise StartFailed(message)
        assert self._hello is not None
        return self._hello

    def open(self) -> Reply:
        """Bring a worker to life and run `opening`. Returns the first reply that is not 'ok', if any."""
        self.hello()
        if self._opened != self.opening:
            for task in self.opening:
                reply = self._run(task, self.start_timeout)
                if reply.status != "ok":
                    self.restart()
                    return replace(reply, at_start=True)
            self._opened = self.opening
        return Reply()

    def run(self, task: Task[AnyReply], timeout: float | None = None) -> AnyReply:
        opened = self.open()
        if opened.status != "ok":
            return task.failed(opened)
        shared = any(each is None or each.context_lost for each in self._background.values())
        reply = self._run(task, timeout or self.timeout)
        if shared and (self._pid is None or reply.context_lost):
            self.restart()  # It may have been another task's doing.
            return self.run(task, timeout)
        if reply.context_lost:
            self.restart()
        return reply

    def begin(self, task: Task[AnyReply]) -> int | None:
        """Start a task beside the others. `collect` takes the ticket."""
        if self.open().status != "ok":
            return None
        ticket = self._send(task, background=True)
        self._background[ticket] = None
        return ticket

    def collect(self, ticket: int | None) -> Reply | None:
        """None if the worker died first, which blames no one."""
        if ticket not in self._background:
            return None
        assert ticket is not None
        if self._background[ticket] is None:
            self._await(ticket, self.timeout)
        reply = self._background.pop(ticket, None)
        if reply is not None and reply.context_lost:
            self.restart()
        return reply

    def _send(self, task: Task[AnyReply], background: bool) -> int:
        assert self._child is not None
        ticket = next(self._ids)
        self._child.send(Order(ticket, self._pid, background, task.module, pack(task)))
        return ticket

    def _run(self, task: Task[AnyReply], timeout: float) -> AnyReply:
        message = self._await(self._send(task, background=False), timeout)
        if isinstance(message, Reply):
            return task.failed(message)
        assert isinstance(message, Answer) and self._child is not None
        if message.traceback:
            raise XcompatError(f"The probe's worker failed; please report this:\n{message.traceback}")
        reply: AnyReply = unpack(message.reply)
        if reply.status in ("ok", "unsupported") or reply.stderr:
            return reply
        return replace(reply, stderr=self._child.output.text())

    def _await(self, ticket: int | None, timeout: float) -> Answer | Hello | Born | Reply:
        """The answer to `ticket` or, without one, a sign of life. A `Reply` is a verdict on the worker's death."""
        child, phase = self._child, None
        assert child is not None
        waited = window_start = 0.0
        faults: int | None = None
        while True:
            message = child.receive(_TICK_SECONDS)  # Short waits let Ctrl-C through on Windows.
            if isinstance(message, Answer):
                if message.id in self._background:
                    self._background[message.id] = (
                        Reply("error") if message.traceback else unpack(message.reply)
                    )
                if message.id == ticket:
                    return message
            elif isinstance(message, Hello | Born) and ticket is None:
                return message
            elif isinstance(message, Exited):
                return self._death(message, phase)
            elif isinstance(message, Phase):
                phase = message.name
            if message is not None:
                continue
            waited += _TICK_SECONDS  # Not the clock, which runs on in a sleeping machine or a stopped job.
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
                if compiling:
                    detail, reading = f"still compiling after {waited:.0f} s", Reading("compiling", waited)
                else:
                    detail, reading = f"no answer within {timeout:g} s", Reading("silence", timeout)
                status: Status = "inconclusive" if compiling or phase == "reference" else "hang"
                return Reply(status, detail, stderr, reading, ended=True)

    def _death(self, message: Exited, phase: str | None) -> Reply:
        assert self._child is not None
        self._child.output.ended.wait(2)
        stderr, code = self._child.output.text(), message.code
        self._forget_life(whole=message.gone)
        # An allocation that fails inside ZLUDA's cuDNN also ends in an abort.
        blameless = was_killed(code) or phase == "reference" or "[ZLUDA] MIOpen failed: 4" in stderr
        status: Status = "inconclusive" if blameless else "crash"
        return Reply(status, f"the process {describe_exit(code)}", stderr, ended=True)

    def _forget_life(self, whole: bool) -> None:
        self._pid = None
        self._background = {
            ticket: reply
            for ticket, reply in self._background.items()
            if reply is not None and not reply.context_lost
        }
        if (child := self._child) is not None:
            child.output.ended.clear()
            if whole:
                self._child = None
                child.close()

    def restart(self) -> None:
        """End the worker's current life; the next task gets a fresh one."""
        message: object = None
        if self._pid is not None and self._child is not None and sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
            deadline = time.monotonic() + 10
            while message := self._child.receive(deadline - time.monotonic()):
                if isinstance(message, Exited):
                    self._child.output.ended.wait(2)
                    break
        elif self._pid is None and self._hello is not None and self._child is not None:
            return
        self._forget_life(whole=not isinstance(message, Exited) or message.gone)

    def close(self) -> None:
        with self._spawning:
            self._closed = True
        self._forget_life(whole=True)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
