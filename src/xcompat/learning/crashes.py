"""From a dead process's journal to a learned route, by way of a recorded run if that is needed."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from xcompat.calls import Watch
from xcompat.launchers.arming import RUN_FOLDER
from xcompat.learning import deaths
from xcompat.learning.journal import SUFFIX, Journal
from xcompat.process.dependencies import BOOT_FILE
from xcompat.store.cache import cache_dirs, writable_dir, write_atomically
from xcompat.text import say

_FOLDER = "journals"
_MOST_SUSPECTS = 4
_FORGOTTEN_AFTER_SECONDS = 30 * 24 * 3600


class Result(enum.IntEnum):
    """What came of a crash. It is also the exit code of postmortem.py."""

    NO_CRASH = 0
    LEARNED = 80
    SETTINGS = 81
    WILL_RECORD = 82
    NO_WAY = 83
    PUT_OFF = 84


NEXT_STEPS = {
    Result.LEARNED: "a way around this crash is stored. Start the app again.",
    Result.SETTINGS: "change the settings file as said above, then start the app again.",
    Result.WILL_RECORD: (
        "the call at fault is not known yet. Start the app again and do the same: "
        "the next run records calls, and may crash once more."
    ),
    Result.NO_WAY: "recording did not lead to a way around this crash. To report it: `xcompat report --app FOLDER`.",
    Result.PUT_OFF: "start the app again: xcompat will then look for a way around the crash.",
}


def _this_app() -> str:
    """Only the same program in the same Python can reproduce a crash, or use up a recorded run."""
    program = next(iter(sys.argv), "")
    names = (sys.prefix, os.path.realpath(program) if os.path.exists(program) else program)
    return hashlib.sha256(os.fsencode(os.path.normcase("\0".join(names)))).hexdigest()[:16]


def _recording_request(journal: Path) -> Path:
    """The file whose presence turns the recording mode on for the app that wrote `journal`."""
    return journal.with_name(journal.name.partition("-")[0] + ".record")


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def start_watching() -> Watch | None:
    """Learn from this app's earlier crashes, and open a journal. None if there is nowhere to write."""
    folder, app = writable_dir(_FOLDER), _this_app()
    if folder is None:
        return None
    request = folder / f"{app}.record"
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir()):
            with contextlib.suppress(OSError):
                if path.suffix == SUFFIX and _recording_request(path) == request:
                    if settle(path, announce=True) == Result.NO_WAY:
                        say(NEXT_STEPS[Result.NO_WAY])
                elif time.time() - path.stat().st_mtime > _FORGOTTEN_AFTER_SECONDS:
                    with deaths.claim(path) as death:
                        in_use = death is None and path.suffix == SUFFIX and path.stat().st_size > 0
                    if not in_use:
                        path.unlink()
        recording = request.exists()
        journal = Journal(folder, app, (lambda: _remove(request)) if recording else None)
        if recording:
            say(
                "recording each call to find the one that crashed. This run may be slower, and crash once more."
            )
        _leave_instructions(journal)
        return Watch(journal, thorough=recording)
    return None


def _what_died(death: deaths.Death, when: str) -> str:
    doing = f" during {death.calls[0].describe()}" if death.calls else ""
    place = f", called from {death.place()}" if death.place() else ""
    return f"{when}the app crashed in native code: it {death.crash()}{doing}{place}."


def settle(path: Path, *, announce: bool) -> Result:
    """Learn what a journal has to teach, then delete it. An interruption leaves it for the next start."""
    result = Result.NO_CRASH
    with deaths.claim(path) as death:
        if death is None:
            return result
        request = _recording_request(path)
        if death.crash():
            if announce:
                say(_what_died(death, "last time, "))
            result = _learn(death) or (Result.NO_WAY if death.recording else Result.WILL_RECORD)
            if result == Result.WILL_RECORD:
                request.touch()
            else:
                _remove(request)
        elif death.recording and death.saw_calls:
            _remove(request)
    _remove(path)
    return result


def _learn(death: deaths.Death) -> Result | None:
    from xcompat.learning.replay import learn

    # A thread that was only passing by may have begun its call after the one at fault.
    suspects = {(call.op, call.dtype, call.device, call.signature()): call for call in death.calls}
    for call in list(suspects.values())[:_MOST_SUSPECTS]:
        say(f"trying {call.op} again in a separate process...")
        try:
            lesson = learn(call)
        except Exception as error:  # The journal must go, or each start would fail on it again.
            say(f"that could not be done: {error}")
            continue
        say(lesson.message)
        if lesson.blames_settings:
            return Result.SETTINGS
        if lesson.rule is not None:
            return Result.LEARNED
    return None


def _leave_instructions(journal: Journal) -> None:
    """Tell `xcompat run`, in its private folder, how to start a process that meets the same stack."""
    if folder := os.environ.get(RUN_FOLDER):
        twin = {"python": sys.executable, "cwd": os.getcwd(), "path": sys.path, "env": dict(os.environ)}
        with contextlib.suppress(OSError):
            write_atomically(Path(folder, f"{journal.path.stem}.json"), json.dumps(twin, default=str))


def review_run(folder: Path, pid: int, code: int) -> Result:
    """After the `xcompat run` of `folder`, whose process `pid` gave `code`: deal with its crashes, if any."""
    results = []
    for path in sorted(path for root in cache_dirs() for path in (root / _FOLDER).glob(f"*{SUFFIX}")):
        with deaths.claim(path, just_ended=str(folder)) as death:
            if death is None or death.run != str(folder):
                continue
        if death.pid == pid:
            death = dataclasses.replace(death, code=code)
            with contextlib.suppress(OSError), path.open("a") as journal:
                journal.write(f"\n{json.dumps({'exit': code})}\n")
        if not death.crash():
            settle(path, announce=False)
            continue
        say(_what_died(death, ""))
        results.append(_settle_in_twin(path, folder / f"{path.stem}.json"))
    return max(results, default=Result.NO_CRASH)


def _settle_in_twin(path: Path, instructions: Path) -> Result:
    if sys.platform == "win32":  # There ZLUDA is injected or loaded by hand, so only the app itself has it.
        return Result.PUT_OFF
    with contextlib.suppress(OSError, ValueError):
        twin = json.loads(instructions.read_bytes())
        command = [
            twin["python"],
            str(BOOT_FILE),
            "-m",
            "xcompat.launchers.postmortem",
            str(path),
            *twin["path"],
        ]
        done = subprocess.run(command, cwd=twin["cwd"], env=twin["env"], stdin=subprocess.DEVNULL, stdout=2)
        return Result(done.returncode) or Result.PUT_OFF
    return Result.PUT_OFF
