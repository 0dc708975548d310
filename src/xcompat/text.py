"""Text from outside (logs, paths, device names, saved files), made safe to show or parse."""

from __future__ import annotations

import codecs
import contextlib
import re
import sys

_ESCAPE_SEQUENCE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    if text.isprintable():
        return text
    plain = re.sub(_ESCAPE_SEQUENCE, "", text)
    return "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in plain)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listing(words: list[str] | tuple[str, ...]) -> str:
    """'a', 'a and b', 'a, b and c'."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def decode(data: bytes) -> str:
    """A small file's text, as Notepad, PowerShell or any other editor saved it."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    head = data[:256]
    if head.count(0) * 4 > len(head):
        return data.decode(
            "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be", "replace"
        )
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode()
    import locale  # Rarely needed, and every configure() imports this module.

    with contextlib.suppress(UnicodeDecodeError):
        return data.decode(locale.getpreferredencoding(False))
    return data.decode("cp1252", "replace")


def say(message: str) -> None:
    """One line on the app's stderr, which may be closed, missing or in a legacy code page."""
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError, LookupError):
        encoding = getattr(sys.stderr, "encoding", None) or "ascii"
        line = f"xcompat: {printable(message)}\n"
        sys.stderr.write(line.encode(encoding, "replace").decode(encoding))
        sys.stderr.flush()
