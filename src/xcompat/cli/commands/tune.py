"""`xcompat tune`."""

from typing import Annotated, Optional

import typer

from xcompat.cli.console import AppOption, JsonOption, console, exit_if_disabled, print_json
from xcompat.errors import UsageError
from xcompat.records import to_json
from xcompat.text import counted, say

_BUDGET = "Start no new measurement after this many seconds."
_DEVICE = "Without COMMAND, tune only this device: cpu, cuda:0, ..."
_RESET = "Forget the tuned choices of every app instead."


def tune(
    command: Annotated[Optional[list[str]], typer.Argument(metavar="[-- COMMAND...]", hidden=True)] = None,
    app: AppOption = None,
    budget: Annotated[float, typer.Option(metavar="S", help=_BUDGET)] = 120,
    device: Annotated[Optional[str], typer.Option(metavar="D", help=_DEVICE)] = None,
    reset: Annotated[bool, typer.Option("--reset", help=_RESET)] = False,
    as_json: JsonOption = False,
) -> None:
    """Time the working routes at real sizes, and keep the fastest for your apps.

    With COMMAND, it starts that app and tunes for the calls that it makes.
    Close other programs that use the GPU first. It needs about as much memory as the app does.
    """
    from xcompat.cli import hints
    from xcompat.cli.progress import showing_progress
    from xcompat.cli.tuning import print_tuning
    from xcompat.launchers.app_option import interpreter_of
    from xcompat.process.jobs import run_job
    from xcompat.store.routes import forget_tuned
    from xcompat.tuning import measuring
    from xcompat.tuning.command import tune_command

    if not 0 < budget < float("inf"):
        raise UsageError(f"--budget is {budget:g}. Give a number of seconds, such as 120.")
    if command and (reset or device or app):
        option = "--reset" if reset else "--device" if device else "--app"
        raise UsageError(f"{option} takes no command. Leave out one or the other.")
    if reset and (device or app):
        raise UsageError("--reset forgets the choices of every app and device. Leave out --app and --device.")
    exit_if_disabled()
    if reset:
        count = forget_tuned()
        print_json({"forgotten": count}) if as_json else print(f"Forgot {counted(count, 'tuned choice')}.")
        return
    if command:
        tuning = tune_command(command, budget, spare_stdout=as_json)
    else:
        with showing_progress("Timing the routes...") as progress:
            tuning = run_job(interpreter_of(app), measuring.tune, budget, device, progress=progress)
    print_json(to_json(tuning)) if as_json else print_tuning(console(), tuning)
    if not command and app is None:
        say(hints.OWN_PYTHON)
    if not command:
        say("If the app loads ZLUDA, or has never started under xcompat, use `xcompat tune -- COMMAND`.")
