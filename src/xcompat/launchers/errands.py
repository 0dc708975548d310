"""Do a command's work in an app's Python, which may lack typer, rich and cffi, and bring back the result."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from typing import IO, Any

from xcompat.detection.model import Environment
from xcompat.errors import UsageError, XcompatError
from xcompat.launchers import pythons, signals
from xcompat.launchers.app_settings import APP_FOLDER
from xcompat.launchers.targets import Target
from xcompat.process import dependencies
from xcompat.process.exits import describe_exit
from xcompat.progress import Progress
from xcompat.records import from_json
from xcompat.store import app_variables
from xcompat.variables import variable

_SECONDS_TO_STOP = 5
_PATH_VARIABLES = ("XCOMPAT_CACHE_DIR", "XCOMPAT_SETTINGS")


class FailedThere(XcompatError):
    """The work failed in the app's Python, whose machine is `environment`."""

    def __init__(self, message: str, environment: Environment) -> None:
        super().__init__(message)
        self.environment = environment


def _variables(target: Target) -> dict[str, str]:
    """The errand runs in another folder, where a relative path would mean something else."""
    paths = {name: os.path.expanduser(variable(name)) for name in _PATH_VARIABLES}
    return {
        **app_variables.missing_here(str(target.python)),
        **os.environ,
        **{name: os.path.abspath(path) for name, path in paths.items() if path},
        dependencies.LENT: dependencies.offer(),
        APP_FOLDER: str(target.folder or ""),
    }


def _start(target: Target, token: str) -> subprocess.Popen[bytes]:
    pythons.check_version(target.python)
    options = ["-s"] if pythons.is_embedded(target.python) else []  # As a portable app starts it.
    command = [
        str(target.python),
        *options,
        str(dependencies.BOOT_FILE),
        "-m",
        "xcompat.launchers.runner",
        token,
    ]
    try:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=target.start_folder,
            env=_variables(target), preexec_fn=signals.die_with_us(),
        )  # fmt: skip
    except OSError as error:
        raise UsageError(
            f"Cannot start {target.python}: {error.strerror}. Give --app a working Python."
        ) from None


def _answer(lines: IO[bytes], token: str, progress: Progress) -> dict[str, Any] | None:
    for line in lines:
        if line.startswith(token.encode()) and line.endswith(b"\n"):
            message: dict[str, Any] = json.loads(line[len(token) :])
            if "step" in message:
                progress.step(*message["step"])
            elif "compiling" in message:
                progress.compiling(message["compiling"])
            else:
                return message
    return None


def send(target: Target, job: str, progress: Progress, **arguments: Any) -> Any:
    """The JSON value that a job of runner.py gives in the target's Python. Its errors are raised here."""
    token = f"@xc{os.urandom(8).hex()}"
    with _start(target, token) as process:
        assert process.stdin is not None and process.stdout is not None
        try:
            with contextlib.suppress(OSError), process.stdin:  # A dead Python is reported below.
                process.stdin.write(json.dumps({"job": job, "arguments": arguments}).encode() + b"\n")
            answer = _answer(process.stdout, token, progress)
        finally:  # After Ctrl-C it is given time to store what it has.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
            process.kill()
    if answer is None:
        raise XcompatError(
            f"{target.python} {describe_exit(process.returncode)} before it gave an answer. "
            "Check that this Python starts, and that it is the app's."
        )
    if "refused" in answer:
        raise UsageError(answer["refused"])
    if "failed" in answer:
        raise FailedThere(answer["failed"], from_json(Environment, answer["environment"]))
    return answer["result"]
