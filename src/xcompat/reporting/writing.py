"""Choose a report's format, and put it in a file."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from xcompat.errors import UsageError
from xcompat.records import SCHEMA
from xcompat.reporting.blocks import Block
from xcompat.reporting.markdown import to_markdown
from xcompat.reporting.page import to_html
from xcompat.text import shorten

Format = Literal["md", "html", "json"]

_FORMATS: dict[str, Format] = {".md": "md", ".txt": "md", ".html": "html", ".htm": "html", ".json": "json"}


def _is_stream(output: str) -> bool:
    return output == "-" or (os.path.exists(output) and not (os.path.isfile(output) or os.path.isdir(output)))


def chosen_format(html: bool, as_json: bool, output: str | None) -> Format:
    if html and as_json:
        raise UsageError("Choose one of --html and --json.")
    asked: Format | None = "html" if html else "json" if as_json else None
    if output is None or _is_stream(output):
        return asked or "md"
    name, suffix = shorten(output, 200), Path(output).suffix.lower()
    if suffix not in _FORMATS:  # It may be some other file of the user's.
        raise UsageError(
            f"Will not write a report to {name!r}. Give -o a name that ends in .md, .html, .json or .txt."
        )
    if asked not in (None, _FORMATS[suffix]) and suffix != ".txt":
        raise UsageError(f"{name} is no name for --{asked}. Give -o a name that ends in .{asked}.")
    return asked or _FORMATS[suffix]


def rendered(form: Format, blocks: Sequence[Block], body: Mapping[str, Any]) -> str:
    if form == "json":
        return json.dumps({"schema": SCHEMA, **body}, indent=2) + "\n"
    return to_html(blocks) if form == "html" else to_markdown(blocks)


def write(output: str, text: str, inputs: Sequence[str]) -> None:
    name = shorten(output, 200)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        if os.path.isfile(output) and any(os.path.samefile(output, each) for each in inputs):
            raise UsageError(f"{name} is the saved probe itself. Give -o another name.")
    try:
        Path(output).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {name}: {error.strerror or error}. Give -o another name.") from None
