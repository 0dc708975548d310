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
    from xcompat.process.signals import exit_as

    ended = launch(command or [])
    if ended.failure and not ended.understood:
        from xcompat.cli.console import console
        from xcompat.cli.diagnoses import print_diagnoses
        from xcompat.diagnosis.explaining import explain_run

        if diagnoses := explain_run(ended.failure, ended.protected):
            screen = console(stderr=True)
            screen.print()
            print_diagnoses(screen, diagnoses, protected=ended.protected)
    if ended.next_step:
        say(ended.next_step)
    exit_as(ended.code)
