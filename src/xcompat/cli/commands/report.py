"""`xcompat report`."""

from typing import Annotated, Optional

import typer

from xcompat.cli.console import JsonOption, exit_if_disabled
from xcompat.errors import UsageError
from xcompat.text import say


def report(
    saved: Annotated[
        Optional[list[str]],
        typer.Argument(
            metavar="[SAVED.json]", help="A saved `xcompat probe --json`, instead of this machine."
        ),
    ] = None,
    diff: Annotated[
        bool, typer.Option("--diff", help="Compare two saved probes: --diff OLD.json NEW.json.")
    ] = False,
    html: Annotated[bool, typer.Option("--html", help="Write a web page instead of Markdown.")] = False,
    as_json: JsonOption = False,
    output: Annotated[
        Optional[str],
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write to a file; .html and .json set the format."
        ),
    ] = None,
) -> None:
    """Write a bug report to share, without user names, home folders or host names.

    With --diff, show what an upgrade broke or mended, and exit with 1 if something broke.
    """
    from xcompat.cli.progress import showing_progress
    from xcompat.reporting import sources, writing
    from xcompat.reporting.diff import compare, diff_document
    from xcompat.reporting.document import document, document_json

    files, form, broke = list(saved or ()), writing.chosen_format(html, as_json, output), False
    if len(files) not in ((2,) if diff else (0, 1)):
        raise UsageError("Name one saved probe, or compare two: xcompat report --diff OLD.json NEW.json")
    if not files:
        exit_if_disabled()
    if diff:
        changes = compare(*map(sources.from_file, files))
        text, broke = writing.rendered(form, diff_document(changes), changes.to_json()), bool(changes.broke)
    else:
        with showing_progress() as progress:
            found = sources.from_file(files[0]) if files else sources.from_this_machine(progress)
        text = writing.rendered(form, document(found), document_json(found))
    if output in (None, "-"):
        print(text, end="")
    else:
        writing.write(str(output), text, files)
        say(f"Wrote {output}")
    raise typer.Exit(int(broke))


def register(app: typer.Typer) -> None:
    app.command()(report)
