"""The small language that signatures are written in.

A phrase is a message's own words. Case, spaces and punctuation do not count.
`*` stands for a short name or number, and `...` for a path or a clause.
"""

import functools
import re
from collections.abc import Iterator

from xcompat.diagnosis.normalising import fold

_GAPS = {"*": 32, "...": 240}
_GAP = re.compile(r"(\*|\.\.\.)")


def literals(phrase: str) -> list[str]:
    return _GAP.split(phrase)[::2]


@functools.cache
def _compiled(phrase: str) -> tuple[list[str], re.Pattern[str]]:
    parts = [f".{{0,{_GAPS[part]}}}?" if part in _GAPS else fold(part) for part in _GAP.split(phrase)]
    return parts[::2], re.compile("".join(parts))


def spans(phrases: tuple[str, ...], folded: str) -> Iterator[tuple[int, int]]:
    for phrase in phrases:
        parts, pattern = _compiled(phrase)
        if all(part in folded for part in parts):
            yield from (match.span() for match in pattern.finditer(folded))


def occurs(phrases: tuple[str, ...], folded: str) -> bool:
    return any(spans(phrases, folded))
