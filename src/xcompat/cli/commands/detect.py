"""`xcompat detect`."""

import sys

from xcompat.cli.console import AppOption, JsonOption, console, print_json


def detect(app: AppOption = None, as_json: JsonOption = False) -> None:
    """Show the GPUs, drivers and libraries, and what is wrong with the installation. Runs no torch."""
    from xcompat.cli import hints
    from xcompat.cli.machine import print_machine
    from xcompat.launchers.app_option import interpreter_of
    from xcompat.pipeline.assessment import describe_machine
    from xcompat.process.jobs import run_job
    from xcompat.records import to_json

    interpreter = interpreter_of(app)
    environment = run_job(interpreter, describe_machine)
    if as_json:
        print_json(to_json(environment))
        return
    terminal = console()
    print_machine(terminal, environment, interpreter.python if interpreter else sys.executable)
    if app is None or not environment.findings:
        terminal.print()
    if not environment.findings:
        probe = hints.command("probe", app)
        terminal.print(f"No fault found in the installation. To test the kernels: {probe}.", soft_wrap=True)
    if app is None:
        terminal.print(hints.OWN_PYTHON, soft_wrap=True)
