"""`xcompat run`."""

from typing import Annotated, Optional

import typer

AppCommand = Annotated[
    Optional[list[str]],
    typer.Argument(metavar="-- COMMAND...", help="What you would type to start the app.", show_default=False),
]


def run(command: AppCommand = None) -> None:
    """Start an app under xcompat's protection, without changing it.

    COMMAND is a program, a .py, .sh or .bat file, or -m MODULE, with its arguments.
    """
    from xcompat.launchers.running import launch
    from xcompat.launchers.signals import exit_as

    outcome = launch(command or [])
    if outcome.failure:
        from xcompat.cli.console import console
        from xcompat.cli.diagnoses import print_diagnoses
        from xcompat.diagnosis import explain

        if diagnoses := explain(outcome.failure):
            print_diagnoses(console(stderr=True), diagnoses)
    exit_as(outcome.code)


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(run)
