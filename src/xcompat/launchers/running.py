"""Start a command so that each Python in it is protected when it imports torch."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from xcompat.errors import UsageError
from xcompat.launchers import commands, pythons, signals
from xcompat.launchers.arming import BOOTED, RUN_FOLDER
from xcompat.launchers.protection import WATCH
from xcompat.launchers.transcript import Transcript
from xcompat.learning import crashes
from xcompat.process import dependencies
from xcompat.process.exits import describe_exit, is_native_crash, was_killed
from xcompat.text import say
from xcompat.variables import is_disabled

_STOPPED_BY_SHELL = {128 + number for number in (1, 2, 9, 15)}


@dataclass(frozen=True)
class AppExit:
    code: int
    """As in `subprocess`: negative for a signal."""
    failure: str | None = None
    """If the app failed by itself, the end of its error output."""
    next_step: str | None = None
    """To be said last."""
    understood: bool = False
    """The cause of the failure is known and has been said, so a diagnosis would only bury it."""
    protected: bool = False


def launch(
    typed: Sequence[str],
    *,
    environment: Mapping[str, str] | None = None,
    watch: str | None = None,
    spare_stdout: bool = False,
) -> AppExit:
    """Run a command to its end, and learn from its crashes. Call it from the main thread.

    `environment` adds variables. `watch` is `module:function`; each process that imports torch calls that
    function for the `Watch` to configure with, and then keeps no crash journal. `spare_stdout` sends the
    command's output to stderr.
    """
    command = commands.resolve(typed)
    variables = {**os.environ, **command.variables, **(environment or {})}
    if is_disabled():
        return AppExit(_run(command, variables)[1])
    folder = Path(tempfile.mkdtemp(prefix="xcompat-run-")).absolute()
    try:
        variables |= _boot_variables(folder, variables.get("PYTHONPATH"), watch)
        with contextlib.ExitStack() as stack:
            if command.python and pythons.is_embedded(command.python):
                stack.enter_context(pythons.reaching_embedded(command.python))
            transcript = Transcript(folder)
            stdout = (transcript.stderr or 2) if spare_stdout else transcript.stdout
            try:
                pid, code = _run(command, variables, stdout, transcript.stderr)
            finally:
                output = transcript.finish()
        protected, crash = (folder / BOOTED).exists(), _review(folder, pid, code)
        stopped = was_killed(code) or (sys.platform != "win32" and code in _STOPPED_BY_SHELL)
        if not (crash or (code and not stopped) or (command.is_script and _ends_in_traceback(output))):
            return AppExit(code, protected=protected)
        lacked_a_module = "ModuleNotFoundError" in output[-2000:]
        step = crashes.NEXT_STEPS.get(crash) or (command.other_python if lacked_a_module else None)
        understood = crash in (crashes.Result.LEARNED, crashes.Result.SETTINGS)
        return AppExit(code, output, step, understood, protected)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _boot_variables(folder: Path, python_path: str | None, watch: str | None) -> dict[str, str]:
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(dependencies.BOOT_FILE.parent), python_path])),
        pythons.BOOT_PATH: str(dependencies.BOOT_FILE),
        dependencies.LENT: dependencies.offer(),
        RUN_FOLDER: str(folder),
        **({WATCH: watch} if watch else {}),
    }


def _run(
    command: commands.Command, variables: dict[str, str], stdout: int | None = None, stderr: int | None = None
) -> tuple[int, int]:
    """The process's id and return code."""

    def start() -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                command.arguments, env=variables, stdout=stdout, stderr=stderr, close_fds=False,
                preexec_fn=signals.die_with_us(),
            )  # fmt: skip
        except OSError as error:
            if isinstance(error, FileNotFoundError) and os.path.isfile(error.filename or ""):
                raise UsageError(
                    f"Cannot start {error.filename}: the program that runs it is missing. "
                    "Check its first line, or make its venv again if that was moved."
                ) from None
            raise UsageError(
                f"Cannot start {error.filename or 'the command'}: {error.strerror}. "
                "Name a program, or a .py, .sh or .bat file."
            ) from None

    with signals.passing_signals_to(start) as app:
        return app.pid, app.wait()


def _review(folder: Path, pid: int, code: int) -> crashes.Result:
    """Say what the user should know of the run, and learn from its crashes."""
    if not (folder / BOOTED).exists():
        say(
            "nothing was protected: the command started no Python, or one that ignores PYTHONPATH "
            "(-I, -E, an embedded Python). Name that Python directly after `xcompat run --`, "
            "or use `xcompat install` on the app's folder."
        )
    with contextlib.suppress(KeyboardInterrupt):  # The next start takes over what is left to learn.
        if result := crashes.review_run(folder, pid, code):
            return result
    if is_native_crash(code):
        say(f"the app crashed in native code: it {describe_exit(code)}.")
    return crashes.Result.NO_CRASH


def _ends_in_traceback(output: str) -> bool:
    """webui.sh and webui.bat exit with 0 whatever became of the app."""
    return "Traceback (most recent call last)" in output[-20_000:]
