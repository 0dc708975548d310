"""`xcompat tune`."""

from typing import Annotated, Optional

import typer

from xcompat.cli.console import JsonOption, console, exit_if_disabled, print_json
from xcompat.errors import UsageError


def tune(
    command: Annotated[
        Optional[list[str]],
        typer.Argument(metavar="[-- COMMAND...]", help="Tune for the calls that this app makes."),
    ] = None,
    budget: Annotated[
        float, typer.Option(metavar="S", help="Start no new measurement after this many seconds.")
    ] = 120,
    device: Annotated[
        Optional[str], typer.Option(metavar="D", help="Tune only this device: cpu, cuda:0, ...")
    ] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Forget the tuned choices instead.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Time the working routes at real sizes, and keep the fastest for your apps.

    Close other programs that use the GPU first. It needs about as much memory as the app does.
    """
    from xcompat.cli.progress import showing_progress
    from xcompat.cli.tuning import print_tuning
    from xcompat.records import to_json
    from xcompat.tuning import measuring
    from xcompat.tuning.command import tune_command

    if not 0 < budget < float("inf"):
        raise UsageError(f"--budget is {budget:g}. Give a number of seconds, such as 120.")
    if command and (reset or device):
        raise UsageError("--reset and --device take no command. Leave out one or the other.")
    exit_if_disabled()
    if reset:
        count = measuring.reset()
        print_json({"forgotten": count}) if as_json else print(
            f"Forgot {count} tuned choice{'s' * (count != 1)}."
        )
        return
    if command:
        tuning = tune_command(command, budget)
    else:
        with showing_progress("Timing the routes...") as progress:
            tuning = measuring.tune(budget, progress, device=device)
    print_json(to_json(tuning)) if as_json else print_tuning(console(), tuning)


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_interspersed_args": False})(tune)
