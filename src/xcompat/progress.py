"""Telling someone who is waiting that nothing has frozen."""

from __future__ import annotations

import time
from collections.abc import Callable

from xcompat.text import say

_SECONDS_BETWEEN_LINES = 20.0

Callback = Callable[[str, int, int], object]
"""Takes a stage in words, the steps done and the steps in all, which is 0 where they are not counted."""
listeners: list[Callback] = []
"""They hear every step that a `Narrator` of this process does, and an empty stage when it is done."""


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
        for listener in listeners:
            listener(stage, done, total)
        self._say(f"{stage} ({done} of {total})..." if total else f"{stage}...")

    def compiling(self, seconds: float) -> None:
        for listener in listeners:
            listener(compiling_words(seconds), 0, 0)
        self._say(compiling_words(seconds))

    def finish(self) -> None:
        for listener in listeners:
            listener("", 0, 0)


class Relay(Progress):
    """Tells `usual`, and then an app's callback, whose failure must not cost the app its protection."""

    def __init__(self, usual: Progress, callback: Callback | None) -> None:
        self._usual, self._callback = usual, callback

    def _call(self, stage: str, done: int, total: int) -> None:
        try:
            if self._callback:
                self._callback(stage, done, total)
        except Exception as error:
            self._callback = None
            say(f"the progress callback failed, and is not called again ({error!r}).")

    def step(self, stage: str, done: int = 0, total: int = 0) -> None:
        self._usual.step(stage, done, total)
        self._call(stage, done, total)

    def compiling(self, seconds: float) -> None:
        self._usual.compiling(seconds)
        self._call(compiling_words(seconds), 0, 0)
