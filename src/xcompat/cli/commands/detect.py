"""`xcompat detect`."""

from __future__ import annotations

import typer

from xcompat.cli.console import JsonOption, console, print_json


def detect(as_json: JsonOption = False) -> None:
    """Show the GPUs, drivers and libraries, and what is wrong with the installation. Runs no torch."""
    from xcompat import detection
    from xcompat.cli.machine import print_machine
    from xcompat.records import to_json

    environment = detection.detect()
    if as_json:
        print_json(to_json(environment))
        return
    terminal = console()
    print_machine(terminal, environment)
    if not environment.findings:
        terminal.print("\nNo fault found in the installation. To test the kernels, run: xcompat probe")


def register(app: typer.Typer) -> None:
    app.command()(detect)
