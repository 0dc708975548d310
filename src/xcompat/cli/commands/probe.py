"""`xcompat probe`."""

import sys
from typing import Annotated, Optional

import typer

from xcompat.cli.console import AppOption, JsonOption, SettingsOption, console, print_json, settings_path
from xcompat.errors import UsageError, XcompatError
from xcompat.text import say
from xcompat.variables import is_disabled


def probe(
    app: AppOption = None,
    device: Annotated[
        Optional[str],
        typer.Option(metavar="D", help="Test only this device: cpu, cuda:0, ... (cuda also means AMD)."),
    ] = None,
    full: Annotated[
        bool,
        typer.Option(
            "--full",
            help="Also make the calls that are known to fault. They need much memory and can reset the display.",
        ),
    ] = False,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Test again, even if a result is stored.")
    ] = False,
    timeout: Annotated[
        Optional[float], typer.Option(metavar="S", help="Seconds that one test may take (30 by default).")
    ] = None,
    settings: SettingsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Test this machine's GPU, and show what is broken and what xcompat does about it.

    Exits with 0 if every operation has a working route, and with 1 if one has none.
    """
    from xcompat.cli import hints
    from xcompat.cli.matrix import print_probe
    from xcompat.cli.progress import showing_progress
    from xcompat.launchers.app_option import interpreter_of
    from xcompat.pipeline.assessment import assess
    from xcompat.process.jobs import run_job

    interpreter = interpreter_of(app)
    python = interpreter.python if interpreter else sys.executable
    try:
        with showing_progress() as progress:
            found = run_job(
                interpreter,
                assess,
                settings_path(settings, app),
                device,
                full,
                refresh,
                timeout,
                progress=progress,
            )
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
