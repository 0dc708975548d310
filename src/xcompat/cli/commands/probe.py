"""`xcompat probe`."""

import sys
from typing import Annotated, Optional

import typer

from xcompat.cli.console import AppOption, JsonOption, SettingsOption, console, print_json
from xcompat.errors import UsageError, XcompatError
from xcompat.text import say
from xcompat.variables import is_disabled

_DEVICE = "Test only this device: cpu, cuda:0, ... (cuda also means AMD)."
_FULL = "Also make the calls that are known to fault. They need much memory and can reset the display."
_REFRESH = "Test again, even if a result is stored."
_TIMEOUT = "Seconds that one test may take (30 by default)."


def probe(
    app: AppOption = None,
    device: Annotated[Optional[str], typer.Option(metavar="D", help=_DEVICE)] = None,
    full: Annotated[bool, typer.Option("--full", help=_FULL)] = False,
    refresh: Annotated[bool, typer.Option("--refresh", help=_REFRESH)] = False,
    timeout: Annotated[Optional[float], typer.Option(metavar="S", help=_TIMEOUT)] = None,
    settings: SettingsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Test this machine's GPU, and show what is broken and what xcompat does about it.

    Exits with 0 if every operation has a working route, and with 1 if one has none.
    """
    from xcompat.cli import hints
    from xcompat.cli.matrix import print_probe
    from xcompat.cli.progress import assess_in
    from xcompat.launchers.app_option import interpreter_of

    interpreter = interpreter_of(app)
    python = interpreter.python if interpreter else sys.executable
    try:
        found = assess_in(interpreter, settings, device, full, refresh, timeout)
    except XcompatError as error:
        if as_json and not isinstance(error, UsageError):
            print_json({"error": str(error)})
        raise
    if as_json:
        print_json(found.to_json())
    if found.error:
        say(f"Tested {python}.{'' if app else f' {hints.OWN_PYTHON}'}")
        raise XcompatError(found.error)
    if is_disabled():
        say("XCOMPAT_DISABLE is set, so nothing was tested. Unset it to probe.")
    elif not as_json:
        print_probe(console(), found.report, found.policy, python, app)
    raise typer.Exit(0 if found.works else 1)
