"""Progress on stderr: a bar in a terminal, and an occasional line in a log."""

import contextlib
import os
from collections.abc import Iterator

import rich.progress

from xcompat.cli.console import console
from xcompat.pipeline.assessment import Assessment, assess
from xcompat.process.jobs import Interpreter, run_job
from xcompat.progress import Narrator, Progress, compiling_words
from xcompat.text import printable


class _Bar(Progress):
    def __init__(self, bar: rich.progress.Progress) -> None:
        self._bar, self._task = bar, bar.add_task("Starting", total=None)

    def step(self, stage: str, done: int = 0, total: int = 0) -> None:
        self._bar.start()
        words = printable(stage)
        self._bar.update(self._task, description=words, completed=done or None, total=total or None)

    def compiling(self, seconds: float) -> None:
        self.step(compiling_words(seconds))


@contextlib.contextmanager
def showing_progress(opening: str = "Testing this machine's kernels...") -> Iterator[Progress]:
    stderr = console(stderr=True)
    if not stderr.is_terminal:
        yield Narrator(opening)
        return
    columns = rich.progress.BarColumn(20), rich.progress.TextColumn("{task.description}", markup=False)
    bar = rich.progress.Progress(*columns, console=stderr, transient=True, redirect_stdout=False)
    try:
        yield _Bar(bar)
    finally:
        bar.stop()


def assess_in(interpreter: Interpreter | None, settings: str | None = None, *options: object) -> Assessment:
    if settings and interpreter:  # An app's Python works in another folder.
        settings = os.path.abspath(os.path.expanduser(settings))
    with showing_progress() as progress:
        return run_job(interpreter, assess, settings, *options, progress=progress)
