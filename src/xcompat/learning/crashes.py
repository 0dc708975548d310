"""From a dead process's journal to a learned route, by way of a recorded run if that is needed."""

import contextlib
import dataclasses
import hashlib
import json
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, get_args

from xcompat.calls import Watch
from xcompat.errors import XcompatError
from xcompat.learning.journal import SUFFIX, Journal
from xcompat.learning.journal_reader import AbandonedJournal, claim
from xcompat.store.cache import cache_dirs, writable_dir
from xcompat.text import say

LAST_TIME = "last time, "
"""How the account of a crash begins at the next start."""
_FOLDER = "journals"
_MOST_SUSPECTS = 4
_FORGOTTEN_AFTER_SECONDS = 30 * 24 * 3600

CrashStatus = Literal["learned", "settings", "will record", "no way", "put off"]
"""What came of a crash. Of several, the user hears of the one that is last here."""
NEXT_STEPS: dict[CrashStatus, str] = {
    "learned": "a way around this crash is stored. Start the app again.",
    "settings": "change the settings file as said above, then start the app again.",
    "will record": (
        "the call at fault is not known yet. Start the app again and do the same: "
        "the next run records calls, and may crash once more."
    ),
    "no way": "recording did not lead to a way around this crash. To report it: `xcompat report --app FOLDER`.",
    "put off": "start the app again: xcompat will then look for a way around the crash.",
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


def start_watching(run: str | None) -> Watch | None:
    """Learn from this app's earlier crashes, and open a journal. None if there is nowhere to write."""
    folder, app = writable_dir(_FOLDER), _this_app()
    if folder is None:
        return None
    request = folder / f"{app}.record"
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir()):
            with contextlib.suppress(OSError):
                if path.suffix == SUFFIX and _recording_request(path) == request:
                    if settle(str(path), announce=True) == "no way":
                        say(NEXT_STEPS["no way"])
                elif time.time() - path.stat().st_mtime > _FORGOTTEN_AFTER_SECONDS:
                    with claim(path) as dead:
                        in_use = dead is None and path.suffix == SUFFIX and path.stat().st_size > 0
                    if not in_use:
                        path.unlink()
        recording = request.exists()
        journal = Journal(folder, app, run, (lambda: _remove(request)) if recording else None)
        if recording:
            say(
                "recording each call to find the one that crashed. This run may be slower, and crash once more."
            )
        return Watch(journal, thorough=recording)
    return None


def _what_died(dead: AbandonedJournal, when: str) -> str:
    doing = f" during {dead.calls[0].describe()}" if dead.calls else ""
    place = f", called from {dead.place()}" if dead.place() else ""
    return f"{when}the app crashed in native code: it {dead.crash()}{doing}{place}."


def settle(journal: str, announce: bool = False) -> CrashStatus | None:
    """Learn what a journal has to teach, then delete it. An interruption leaves it for the next start."""
    path = Path(journal)
    status: CrashStatus | None = None
    with claim(path) as dead:
        if dead is None:
            return None
        request = _recording_request(path)
        if dead.crash():
            if announce:
                say(_what_died(dead, LAST_TIME))
            status = _learn(dead) or ("no way" if dead.recording else "will record")
            if status == "will record":
                with contextlib.suppress(OSError):
                    request.touch()
            else:
                _remove(request)
        elif dead.recording and dead.saw_calls:
            _remove(request)
    _remove(path)
    return status


def _learn(dead: AbandonedJournal) -> CrashStatus | None:
    from xcompat.learning.replay import learn

    # A thread that was only passing by may have begun its call after the one at fault.
    suspects = {(call.op, call.dtype, call.device, call.signature()): call for call in dead.calls}
    for call in list(suspects.values())[:_MOST_SUSPECTS]:
        say(f"trying {call.op} again in a separate process...")
        try:
            lesson = learn(call)
        except Exception as error:  # The journal must go, or each start would fail on it again.
            say(f"that could not be done: {error}")
            continue
        say(lesson.message)
        if lesson.blames_settings:
            return "settings"
        if lesson.rule is not None:
            return "learned"
    return None


def review_run(run: str, pid: int, code: int, mail: Mapping[tuple[int, type], object]) -> CrashStatus | None:
    """After the `xcompat run` of the folder `run`, whose process `pid` gave `code`: deal with its crashes."""
    from xcompat.process.jobs import Interpreter, run_job  # Not at an app's start, which imports this module.

    statuses: list[CrashStatus] = []
    for path in sorted(path for root in cache_dirs() for path in (root / _FOLDER).glob(f"*{SUFFIX}")):
        with claim(path, just_ended=run) as dead:
            if dead is None or dead.run != run:
                continue
        if dead.pid == pid:
            dead = dataclasses.replace(dead, code=code)
            with contextlib.suppress(OSError), path.open("a") as journal:
                journal.write(f"\n{json.dumps({'exit': code})}\n")
        if not dead.crash():
            settle(str(path))
            continue
        say(_what_died(dead, ""))
        status, interpreter = None, mail.get((dead.pid, Interpreter))
        # On Windows ZLUDA may be injected, and then only the app itself has it.
        if sys.platform != "win32" and isinstance(interpreter, Interpreter):
            with contextlib.suppress(XcompatError):
                status = run_job(interpreter, settle, str(path))
        statuses.append(status or "put off")
    return max(statuses, key=get_args(CrashStatus).index, default=None)
