"""`xcompat tune -- COMMAND`: record the command's calls, then time them with the command's own Python."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from xcompat.errors import XcompatError
from xcompat.process import dependencies
from xcompat.records import from_json, to_json
from xcompat.text import say
from xcompat.tuning.recording import FOLDER, Recording

TYPE_CHECKING = False
if TYPE_CHECKING:  # In the app's Python, its imports must wait until `_measure` has set up the import path.
    from xcompat.tuning.measuring import Tuning

_RESULT = "result"


def _recordings(folder: Path) -> list[Recording]:
    """The busiest process first. Others count only if they ran on the same Python."""
    found = [from_json(Recording, json.loads(path.read_bytes())) for path in sorted(folder.glob("*.json"))]
    found.sort(key=lambda each: -sum(each.counts))
    return [each for each in found if each.python == found[0].python]


def tune_command(command: Sequence[str], budget: float, spare_stdout: bool = False) -> Tuning:
    """With `spare_stdout`, all that the app prints goes to stderr."""
    from xcompat.launchers.commands import resolve
    from xcompat.launchers.running import launch
    from xcompat.tuning.measuring import Tuning

    resolve(command)  # A mistyped command is refused before any word on how to use the app.
    with tempfile.TemporaryDirectory(prefix="xcompat-tune-", ignore_cleanup_errors=True) as folder:
        say("Use the app as you usually do, then close it. Its calls are timed afterwards.")
        outcome = launch(
            command,
            environment={FOLDER: folder},
            watch="xcompat.tuning.recording:watch",
            spare_stdout=spare_stdout,
        )
        recordings = _recordings(Path(folder))
        if not recordings:
            cause, remedy = "made no", "Generate something before you close the app"
            if outcome.failure is not None:
                cause, remedy = "failed before it made a", "Mend the error above"
            if outcome.next_step:
                say(outcome.next_step)
            raise XcompatError(
                f"The command {cause} convolution or attention call, so there is nothing to tune. "
                f"{remedy}, or run `xcompat tune` alone."
            )
        if outcome.failure is not None:
            say("The command failed. Only the calls that it had made by then are timed.")
        app = recordings[0]
        subprocess.run(
            [app.python, dependencies.BOOT_FILE, "-m", "xcompat.tuning.command", folder, str(budget)],
            env=app.variables,
            stdout=2,
            check=False,
        )
        try:
            return from_json(Tuning, json.loads(Path(folder, _RESULT).read_bytes()))
        except OSError:
            raise XcompatError(
                f"The calls could not be timed. `xcompat probe --app {app.python}` may say why."
            ) from None


def _measure(folder: Path, budget: float) -> None:
    recordings = _recordings(folder)
    sys.path[:] = recordings[0].import_path
    dependencies.borrow()
    from xcompat.detection.loaded import load_libraries
    from xcompat.progress import Narrator
    from xcompat.tuning import demand, measuring

    load_libraries(recordings[0].libraries)
    wanted = demand.grouped(pair for each in recordings for pair in zip(each.calls, each.counts, strict=True))
    try:
        tuning = measuring.tune(budget, Narrator(f"Timing {len(wanted)} kinds of call..."), wanted)
    except XcompatError as error:
        say(str(error))
    except KeyboardInterrupt:
        say("Stopped. What was measured so far is stored.")
    else:
        (folder / _RESULT).write_text(json.dumps(to_json(tuning)), encoding="utf-8")


if __name__ == "__main__":
    _measure(Path(sys.argv[1]), float(sys.argv[2]))
