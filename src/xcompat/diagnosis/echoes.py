"""xcompat's own diagnoses inside a saved log. They name ZLUDA, cards and errors that the log never showed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from xcompat.diagnosis.advice import fix_for
from xcompat.diagnosis.context import Context
from xcompat.diagnosis.knowledge import Signature, knowledge
from xcompat.diagnosis.normalising import Page, fold

GOT_PAST = "This got past xcompat."
_MOST_LINES = 60
# In folded characters.
_LONGEST_LABEL, _OPENING, _LOOK_BACK = 10, 12, 20_000


def shows_protection(page: Page) -> bool:
    return fold(GOT_PAST) in page.folded


def without_echoes(page: Page) -> Page:
    echoed = {number for each in knowledge().signatures for number in _echoed_lines(page, each)}
    return page.without(echoed) if echoed else page


def _echoed_lines(page: Page, signature: Signature) -> Iterator[int]:
    heading, end = fold(signature.title + signature.id), 0
    while (start := page.folded.find(heading, end)) >= 0:
        end = start + len(heading)
        first, body = page.line_at(start), page.line_at(end - 1) + 1
        if start - page.start_of(first) > _LONGEST_LABEL:  # The log has lost its line breaks.
            continue
        yield from range(first, body)
        numbers = range(body, min(body + _MOST_LINES, len(page.lines)))
        fix = next((number for number in numbers if page.lines[number].startswith("Fix:")), None)
        if fix is None:
            continue
        cause = next((number for number in range(body, fix) if page.lines[number].startswith("Cause:")), fix)
        # A quoted error counts only where the error itself was cut off.
        before = page.folded[max(start - _LOOK_BACK, 0) : start]
        yield from (number for number in range(body, cause) if fold(page.lines[number]) in before)
        yield from range(cause, fix + 1)
        rest = range(fix + 1, numbers.stop)
        yield from itertools.takewhile(functools.partial(_continues_fix, page, signature.id), rest)


def _continues_fix(page: Page, signature_id: str, number: int) -> bool:
    """A console may have wrapped the fix, even at the end of a sentence."""
    opening = fold(page.lines[number])[:_OPENING]
    return not page.lines[number - 1].endswith(".") or opening in _wordings(signature_id)


@functools.cache
def _wordings(signature_id: str) -> str:
    signature = next(each for each in knowledge().signatures if each.id == signature_id)
    forms = itertools.product(knowledge().apps, ("linux", "windows"), (False, True))
    return " ".join(fold(fix_for(signature, Context(app, os=os), protected)) for app, os, protected in forms)
