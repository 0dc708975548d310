"""Telling someone who is waiting that nothing has frozen."""

from __future__ import annotations

import time

from xcompat.text import say

_SECONDS_BETWEEN_LINES = 20.0


class Progress:
    """Hears how a long job is going. This one says nothing."""

    def step(self, stage: str, done: int = 0, total: int = 0) -> None:
        pass

    def compiling(self, seconds: float) -> None:
        pass


def compiling_words(seconds: float) -> str:
    return f"The driver seems to be compiling kernels ({seconds:.0f} s so far). A first run can take many minutes."


class Narrator(Progress):
    """Says `opening` when work begins, then a line now and then."""

    def __init__(self, opening: str) -> None:
        self._opening = opening
        self._last: float | None = None

    @property
    def has_spoken(self) -> bool:
        return self._last is not None

    def _say(self, message: str) -> None:
        if self._last is None or time.monotonic() - self._last > _SECONDS_BETWEEN_LINES:
            say(self._opening if self._last is None else message)
            self._last = time.monotonic()

    def step(self, stage: str, done: int = 0, total: int = 0) -> None:
        self._say(f"{stage} ({done} of {total})..." if total else f"{stage}...")

    def compiling(self, seconds: float) -> None:
        self._say(compiling_words(seconds))
