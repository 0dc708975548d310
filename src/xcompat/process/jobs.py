"""The one way to call a function of xcompat in another Python, which may lack typer, rich and cffi."""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from xcompat.errors import UsageError, XcompatError
from xcompat.process import dependencies, signals
from xcompat.process.channel import Channel
from xcompat.process.exits import describe_exit
from xcompat.process.libraries import load_libraries
from xcompat.progress import Progress
from xcompat.records import from_json, to_json

Returned = TypeVar("Returned")
_SECONDS_TO_STOP = 5
# `-c` puts the app's folder first, where its own json.py would replace Python's.
_SERVE = (
    f"import sys; sys.path[:] = filter(None, sys.path); {dependencies.IMPORT_XCOMPAT}; "
    "from xcompat.process.jobs import serve; serve(sys.argv[1])"
)


@dataclass(frozen=True)
class Interpreter:
    """How to start a process that meets an app's stack. `variables` may hold secrets: never store one."""

    python: str
    folder: str | None
    variables: dict[str, str]
    options: tuple[str, ...] = ()
    import_path: tuple[str, ...] | None = None
    preload: tuple[str, ...] = ()

    @classmethod
    def current(cls, preload: tuple[str, ...]) -> Interpreter:
        options, path = ("-s",) * sys.flags.no_user_site, tuple(map(os.path.abspath, sys.path))
        return cls(sys.executable, os.getcwd(), dict(os.environ), options, path, preload)


@dataclass(frozen=True)
class _Job:
    function: str
    arguments: tuple[Any, ...]
    interpreter: Interpreter


@dataclass(frozen=True)
class _Reply:
    """Progress, or else the end: an error or a result."""

    step: tuple[Any, ...] | None = None
    compiling: float | None = None
    error: str | None = None
    is_usage_error: bool = False
    result: Any = None


def run_job(
    interpreter: Interpreter | None,
    function: Callable[..., Returned],
    *arguments: object,
    progress: Progress | None = None,
) -> Returned:
    """Call a module-level function there, or here for None. It gets `progress` if it has that parameter.

    The arguments and the result travel as its annotations describe them. An XcompatError is raised here.
    """
    progress, hints = progress or Progress(), get_type_hints(function)
    if interpreter is None:
        return function(*arguments, **({"progress": progress} if "progress" in hints else {}))
    job = _Job(f"{function.__module__}:{function.__name__}", arguments, interpreter)
    token = os.urandom(8).hex()
    try:
        process = subprocess.Popen(
            [interpreter.python, *interpreter.options, "-c", _SERVE, token], stdin=subprocess.PIPE,
            stdout=subprocess.PIPE, cwd=interpreter.folder, preexec_fn=signals.die_with_us(),
            env={**interpreter.variables, dependencies.LENT: dependencies.offer()},
        )  # fmt: skip
    except OSError as error:
        raise UsageError(
            f"Cannot start {interpreter.python}: {error.strerror}. Name a working Python."
        ) from None
    assert process.stdin is not None and process.stdout is not None
    with process:
        try:
            with contextlib.suppress(OSError), process.stdin:  # A dead Python is reported below.
                process.stdin.write(json.dumps(to_json(job)).encode() + b"\n")
            for line in process.stdout:
                if not (line.startswith(token.encode()) and line.endswith(b"\n")):
                    continue
                reply = from_json(_Reply, json.loads(line[len(token) :]))
                if reply.step is not None:
                    progress.step(*reply.step)
                elif reply.compiling is not None:
                    progress.compiling(reply.compiling)
                elif reply.error is not None:
                    raise (UsageError if reply.is_usage_error else XcompatError)(reply.error)
                else:
                    result: Returned = from_json(hints["return"], reply.result)
                    return result
        finally:  # After Ctrl-C it is given time to store what it has.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
            process.kill()
    raise XcompatError(
        f"{interpreter.python} {describe_exit(process.returncode)} before it gave an answer. "
        "Check that this Python starts, and that it is the app's."
    )


class _Replies(Channel, Progress):
    def step(self, stage: str, done: int = 0, total: int = 0) -> None:
        self.send(to_json(_Reply(step=(stage, done, total))))

    def compiling(self, seconds: float) -> None:
        self.send(to_json(_Reply(compiling=seconds)))


def serve(token: str) -> None:
    """The other Python's end."""
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        replies = _Replies(token)
        job = from_json(_Job, replies.receive())
        sys.path[:] = job.interpreter.import_path or sys.path
        dependencies.borrow()
        load_libraries(job.interpreter.preload)
        function = pkgutil.resolve_name(job.function)
        arguments = map(from_json, get_type_hints(function).values(), job.arguments)
        try:
            reply = _Reply(result=run_job(None, function, *arguments, progress=replies))
        except XcompatError as error:
            reply = _Reply(error=str(error), is_usage_error=isinstance(error, UsageError))
        replies.send(to_json(reply))
