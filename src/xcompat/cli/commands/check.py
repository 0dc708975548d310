"""`xcompat check`."""

from typing import Annotated

import typer

from xcompat.cli.commands.run import AppCommand, conclude
from xcompat.cli.console import JsonOption, print_json
from xcompat.errors import UsageError
from xcompat.records import to_json
from xcompat.variables import is_disabled

_NEXT = typer.Option("--next", help="Start nothing. Check the next run of an app that has xcompat installed.")


def check(
    command: AppCommand = None, next_run: Annotated[bool, _NEXT] = False, as_json: JsonOption = False
) -> None:
    """Start an app, compare its own calls with the right answer, and route around those that are wrong.

    Use it when an image comes out black or noisy. COMMAND is as for `xcompat run`. In the app, do again
    what went wrong. Later runs under `xcompat run` or an installed xcompat keep the routes.
    """
    from xcompat.checking.outcome import merged
    from xcompat.launchers.running import launch
    from xcompat.learning.crashes import check_next_run

    if is_disabled():
        raise UsageError("XCOMPAT_DISABLE is set, so nothing can be checked. Unset it.")
    if next_run == bool(command):
        raise UsageError("Give either the app's command, as in `xcompat check -- python main.py`, or --next.")
    if next_run:
        check_next_run(any_app=True)
        print_json({"next": True}) if as_json else print(
            "The next run is checked. Start the app, and do again what went wrong."
        )
        return
    ended = launch(command or [], spare_stdout=as_json, check=True)
    if as_json:
        print_json(to_json(merged(ended.mail.values())))
    conclude(ended, was_checked=True)
