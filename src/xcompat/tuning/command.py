"""`xcompat tune -- COMMAND`: record the command's calls, then time them with the command's own Python."""

from __future__ import annotations

from collections.abc import Sequence

from xcompat.errors import XcompatError
from xcompat.launchers.commands import resolve
from xcompat.launchers.running import launch
from xcompat.process.jobs import run_job
from xcompat.progress import Narrator
from xcompat.text import say
from xcompat.tuning import demand
from xcompat.tuning.measuring import Tuning, tune
from xcompat.tuning.recording import Recording


def tune_command(command: Sequence[str], budget: float, spare_stdout: bool = False) -> Tuning:
    """With `spare_stdout`, all that the app prints goes to stderr."""
    resolve(command)  # A mistyped command is refused before any word on how to use the app.
    say("Use the app as you usually do, then close it. Its calls are timed afterwards.")
    ended = launch(command, watch="xcompat.tuning.recording:watch", spare_stdout=spare_stdout)
    recordings = [each for each in list(ended.mail.values()) if isinstance(each, Recording)]
    if not recordings:
        cause, remedy = "made no", "Generate something before you close the app"
        if ended.failure is not None:
            cause, remedy = "failed before it made a", "Mend the error above"
        if ended.next_step:
            say(ended.next_step)
        raise XcompatError(
            f"The command {cause} convolution or attention call, so there is nothing to tune. "
            f"{remedy}, or run `xcompat tune` alone."
        )
    if ended.failure is not None:
        say("The command failed. Only the calls that it had made by then are timed.")
    busiest = max(recordings, key=lambda each: sum(each.counts))
    app, flags_off = busiest.interpreter, busiest.flags_off
    alike = [each for each in recordings if each.interpreter.python == app.python]
    wanted = demand.grouped(pair for each in alike for pair in zip(each.calls, each.counts, strict=True))
    narrator = Narrator(f"Timing {len(wanted)} kinds of call...")
    try:
        return run_job(app, tune, budget, None, wanted, flags_off, progress=narrator)
    except KeyboardInterrupt:
        say("Stopped. What was measured so far is stored.")
        raise
