"""`xcompat run`."""

from typing import Annotated, Optional

import typer

from xcompat.text import say

AppCommand = Annotated[Optional[list[str]], typer.Argument(metavar="-- COMMAND...", hidden=True)]


def run(command: AppCommand = None) -> None:
    """Start an app under xcompat's protection, without changing it.

    COMMAND is what you would type to start it: a program, a .py, .sh or .bat file, or -m MODULE,
    with its arguments.
    """
    from xcompat.launchers.running import launch
    from xcompat.launchers.signals import exit_as

    outcome = launch(command or [])
    if outcome.failure and not outcome.understood:
        from xcompat.cli.console import console
        from xcompat.cli.diagnoses import print_diagnoses
        from xcompat.diagnosis.explaining import explain_run

        if diagnoses := explain_run(outcome.failure, outcome.protected):
            screen = console(stderr=True)
            screen.print()
            print_diagnoses(screen, diagnoses, protected=outcome.protected)
    if outcome.next_step:
        say(outcome.next_step)
    exit_as(outcome.code)


def register(app: typer.Typer) -> None:
    settings = {"allow_interspersed_args": False, "ignore_unknown_options": True}
    app.command(short_help="Start any app under xcompat's protection.", context_settings=settings)(run)
