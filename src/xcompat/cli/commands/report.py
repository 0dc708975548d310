"""`xcompat report`."""

from typing import Annotated, Optional

import typer

from xcompat.cli.console import AppOption, JsonOption, SettingsOption, exit_if_disabled
from xcompat.errors import UsageError
from xcompat.text import say

_DIFF = "Compare two saved probes: --diff OLD.json NEW.json."
_OUTPUT = "Write to a file whose name ends in .md, .html, .json or .txt."


def report(
    saved: Annotated[Optional[list[str]], typer.Argument(metavar="[SAVED.json]", hidden=True)] = None,
    app: AppOption = None,
    settings: SettingsOption = None,
    diff: Annotated[bool, typer.Option("--diff", help=_DIFF)] = False,
    html: Annotated[bool, typer.Option("--html", help="Write a web page instead of Markdown.")] = False,
    as_json: JsonOption = False,
    output: Annotated[Optional[str], typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT)] = None,
) -> None:
    """Write a bug report to share, without secrets, user names, home folders or host names.

    SAVED.json is what `xcompat probe --json` printed, to use instead of this machine.
    With --diff, show what an upgrade broke or mended, and exit with 1 if something broke.
    """
    from xcompat.cli import hints
    from xcompat.cli.progress import assess_in
    from xcompat.launchers.app_option import interpreter_of
    from xcompat.reporting import sources, writing
    from xcompat.reporting.diff import compare, diff_document
    from xcompat.reporting.document import document, document_json

    files, form, broke = list(saved or ()), writing.chosen_format(html, as_json, output), False
    if len(files) not in ((2,) if diff else (0, 1)):
        raise UsageError("Name one saved probe, or compare two: xcompat report --diff OLD.json NEW.json")
    if files and (app or settings):
        raise UsageError("--app and --settings are for this machine. Leave them out, or the saved probe.")
    if diff:
        changes = compare(*map(sources.from_file, files))
        text, broke = writing.rendered(form, diff_document(changes), changes.to_json()), bool(changes.broke)
    else:
        if files:
            found = sources.from_file(files[0])
        else:
            exit_if_disabled()
            found = sources.from_probe(assess_in(interpreter_of(app), settings))
        text = writing.rendered(form, document(found), document_json(found))
    if output in (None, "-"):
        print(text, end="")
    else:
        writing.write(str(output), text, files)
        say(f"Wrote {output}")
    if not files and app is None:
        say(hints.OWN_PYTHON)
    raise typer.Exit(int(broke))
