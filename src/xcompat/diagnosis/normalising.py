"""Text as a console or a forum mangled it, to what the program printed."""

from __future__ import annotations

import bisect
import copy
import html
import itertools
import re
from collections.abc import Iterable

# The escape character survives as itself, as a glyph or spelt out, and is sometimes dropped.
_TERMINAL_CODE = re.compile(
    r"\x1b\[[0-?]{0,32}[@-~]|\x1b\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\)|\x1b\([AB0]"
    r"|(?:[←␛\ufffd]|\^\[|\\x1[bB]|\\u001[bB]|\\033|#033|\\e)\[[0-9;?]{0,32}[A-Za-z]|\[[0-9;]{1,24}m(?![s\]])"
)
_ESCAPE = re.compile(
    r'(?P<path>File "[A-Za-z]:\\(?!\\)[^"\n]{1,400}"|\b[A-Z]:\\(?![\\n])[^\s"]{1,260}|(?<=-packages)\\n'
    r"|\\[nrt][\w-]{1,40}\.(?:dll|pyd?|exe|rs|dat|cpp|cc|h)\b"
    r"|\\(?:n(?:ative|n|vidia|odes)|r(?:ocblas|ocm\w*)|t(?:orch\w*|ransformers|riton))(?=[\\/]))"
    r"|\\\\n(?![a-z])|\\r(?=\\n|[^a-z])|\\t(?![a-z])|\\u[0-9a-fA-F]{4}|\\[n\"'/]|\\\\"
)
_ENTITY = re.compile(r"&(?:quot|amp|lt|gt|nbsp|apos|#\d{2,5}|#x[0-9a-fA-F]{2,4});")
_JSON_RECORD = re.compile(r'^\{"log": ?"|^", ?"stream": ?"std.*', re.MULTILINE)
_BOXES = "\u2500-\u259f\u2771\ufeff\u200b"
_PREFIX = re.compile(
    rf"""(?:[\s>|{_BOXES}³º]+
    | \[?(?:\d{{4}}[-/.]\d\d[-/.]\d\d[T\s_]|[A-Z][a-z]{{2}}\s+\d\d?\s|\d\d?[/.]\d\d?[/.]\d{{4}},?\s)?
      \d\d?:\d\d:\d\d(?:[-.,:]\d{{1,9}})?(?:\s?[AP]M|Z|\s?[+-]\d\d:?\d\d|\sUTC)?\]?(?:\s[-:]\s|\sstd(?:out|err)\s[FP]\s)?
    | \[(?:rank\d+|default\d+|(?i:std(?:out|err)|info|error|warning|debug)|\s*\d+\.\d+)\]:?
    | (?:INFO|DEBUG|ERROR|WARNING)(?=\s\s)
    | [\w.-]{{1,40}}[-_]\d+\s+\|
    | (?:[\w.-]{{1,40}}\s)?[\w.-]{{1,40}}\[\d+\]:
    | \(\w{{1,40}}\spid=\d+\)
    ){{0,12}}""",
    re.VERBOSE,
)
_PROGRESS = re.compile(r"\d{1,3}%\|[^|]{0,200}\|\s*[\w./]{1,30} \[[^\]]{0,120}\]")
_MARGIN = " \t\xa0|│║┃³º"
_SOURCE_CODE = re.compile(r"""(?:raise [\w.]+\(|(?:el)?if .*["'].*:$|assert \w|\d+ {1,3}│)""")
_OUR_OWN_WORDS = re.compile(r"(?:^|xcompat\W{1,3})xcompat: |XcompatWarning: .{1,60} refused ")
_LONGEST_MENTION = 600
_NOT_ALPHANUMERIC = bytes(byte for byte in range(128) if not chr(byte).isalnum())


def fold(text: str) -> str:
    """Lower-case ASCII letters and digits alone: no wrap, box or quoting style changes these."""
    return text.encode("ascii", "ignore").translate(None, _NOT_ALPHANUMERIC).decode().lower()


def _unescape(match: re.Match[str]) -> str:
    escape = match[0]
    if match["path"]:
        return escape
    if escape[1] == "u":
        return chr(int(escape[2:], 16))
    return {"n": "\n", "r": "\n", "t": " "}.get(escape[-1], escape[-1])


def clean_lines(text: str) -> list[str]:
    text = _ESCAPE.sub(_unescape, _TERMINAL_CODE.sub("", text))
    text = _JSON_RECORD.sub("", _ENTITY.sub(lambda entity: html.unescape(entity[0]), text))
    lines = []
    for line in filter(None, _PROGRESS.sub("\n", text).splitlines()):
        prefix = _PREFIX.match(line)
        if line := line[prefix.end() if prefix else 0 :].rstrip(_MARGIN):
            lines.append(line)
    return lines


class Page:
    """Cleaned lines, and their folded text in which phrases are searched."""

    def __init__(self, excerpts: Iterable[str]) -> None:
        self.excerpts = list(excerpts)
        """As they were. Cleaning takes the `\\n` of a Windows path for a line break."""
        self._index([line for excerpt in self.excerpts for line in clean_lines(excerpt)])

    def _index(self, lines: list[str]) -> None:
        self.lines = lines
        folded = [fold(line) for line in self.lines]
        self.folded = "".join(folded)
        self._starts = [0, *itertools.accumulate(map(len, folded))]

    def without(self, spans: Iterable[tuple[int, int]]) -> Page:
        """With the letters and digits of these stretches of `folded` erased."""
        erased = bytearray(len(self.folded))
        for start, end in spans:
            erased[start:end] = b"\1" * (end - start)
        marks = (erased[start:end] for start, end in itertools.pairwise(self._starts))
        page = copy.copy(self)
        page._index(list(map(_erase, self.lines, marks)))
        return page

    def line_at(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset) - 1

    def start_of(self, line: int) -> int:
        return self._starts[line]

    def is_mere_mention(self, offset: int) -> bool:
        """Code in a traceback names errors that did not happen, and xcompat quotes those that it got past."""
        number = self.line_at(offset)
        line = self.lines[number][:400]
        # In a log without line breaks, a later error is on the same line.
        is_near_start = offset - self._starts[number] < _LONGEST_MENTION
        return is_near_start and bool(_SOURCE_CODE.match(line) or _OUR_OWN_WORDS.search(line))

    def quote(self, start: int, end: int) -> list[str]:
        """The lines that hold folded[start:end]. A very long one is cut down to that part."""
        last = self.line_at(end - 1)
        if self.lines[last].endswith(":") and last + 1 < len(self.lines):  # The reason is on the next line.
            last += 1
        first = self.line_at(start)
        if (
            first and "panicked at" in self.lines[first - 1][:100]
        ):  # Rust names the library on the line before.
            first -= 1
        numbers = range(first, last + 1)
        return [_around(self.lines[number], start - self._starts[number]) for number in numbers]


def _erase(line: str, marks: bytearray) -> str:
    if 1 not in marks:
        return line
    is_erased = iter(marks)
    return re.sub("[A-Za-z0-9]", lambda match: "" if next(is_erased) else match[0], line)


def _around(line: str, folded_offset: int, width: int = 400) -> str:
    if len(line) <= width:
        return line
    centre = bisect.bisect_left(range(len(line)), folded_offset, key=lambda end: len(fold(line[:end])))
    start = centre - 60 if centre > width // 2 else 0
    return (
        ("..." if start else "") + line[start : start + width] + ("..." if start + width < len(line) else "")
    )
