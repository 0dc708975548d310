"""Inside the app, as it imports torch: learn from its last crash, then configure with a journal."""

from __future__ import annotations

import os
import pkgutil
import sys
import warnings

from xcompat.errors import XcompatWarning
from xcompat.process import dependencies
from xcompat.store import cache
from xcompat.text import printable, say
from xcompat.variables import is_disabled

WATCH = "XCOMPAT_WATCH"
"""`module:function` that gives the `Watch` to use in place of the crash journal."""
_ANNOUNCED = "XCOMPAT_ANNOUNCED"
"""What a parent process has said, so that its workers do not repeat it."""


def _show_our_warnings_plainly() -> None:
    """The app's author did not call xcompat, so a file and a line of source would tell its user nothing."""
    usual = warnings.formatwarning

    def format_warning(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, line: str | None = None
    ) -> str:
        if issubclass(category, XcompatWarning):
            return (
                f"xcompat: {printable(str(message)).removeprefix('xcompat is ').removeprefix('xcompat ')}\n"
            )
        return usual(message, category, filename, lineno, line)

    warnings.formatwarning = format_warning


def protect() -> None:
    if is_disabled():
        return
    dependencies.borrow()  # The imports below may need it.
    from xcompat.launchers import app_settings
    from xcompat.learning import crashes
    from xcompat.pipeline.configure import configure
    from xcompat.store import app_variables, reports

    _show_our_warnings_plainly()
    script = next(iter(sys.argv), "")
    app_settings.adopt(os.environ.get(app_settings.APP_FOLDER, ""), os.path.dirname(script))
    app_variables.remember()
    # A probe tells of its progress and of each change.
    quiet = bool(cache.files(reports.FOLDER, reports.report_name(reports.stack_key(), None)))
    chosen = os.environ.get(WATCH)
    configuration = configure(
        watch=pkgutil.resolve_name(chosen)() if chosen else crashes.start_watching(), quiet=quiet
    )
    summary = configuration.summary()
    if os.environ.get(_ANNOUNCED) != summary:
        os.environ[_ANNOUNCED] = summary
        for line in (*(configuration.policy.notices if quiet else ()), summary):
            say(line)
