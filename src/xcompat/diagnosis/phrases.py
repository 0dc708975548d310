"""The small language that signatures are written in.

A phrase is a message's own words. Case, spaces and punctuation do not count.
`*` stands for a short name or number, and `...` for a path or a clause.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator

from xcompat.diagnosis.normalising import fold

_GAPS = {"*": 32, "...": 240}
_GAP = re.compile(r"(\*|\.\.\.)")


def literals(phrase: str) -> list[str]:
    return _GAP.split(phrase)[::2]


def expression(phrase: str, reduce: Callable[[str], str], *, shortest: bool) -> str:
    """The regular expression for `phrase` in text that went through `reduce`."""
    lazy = "?" if shortest else ""
    return "".join(
        f".{{0,{_GAPS[part]}}}{lazy}" if part in _GAPS else reduce(part) for part in _GAP.split(phrase)
    )


@functools.cache
def _compiled(phrase: str) -> tuple[list[str], re.Pattern[str]]:
    return [fold(part) for part in literals(phrase)], re.compile(expression(phrase, fold, shortest=True))


def spans(phrases: tuple[str, ...], folded: str) -> Iterator[tuple[int, int]]:
    for phrase in phrases:
        parts, pattern = _compiled(phrase)
        if all(part in folded for part in parts):
            yield from (match.span() for match in pattern.finditer(folded))


def occurs(phrases: tuple[str, ...], folded: str) -> bool:
    return any(spans(phrases, folded))
