"""Inside the app, as it imports torch: learn from its last crash, then configure with a journal."""

from __future__ import annotations

import os
import pkgutil

from xcompat import storage
from xcompat.launchers import lending
from xcompat.text import say
from xcompat.variables import is_disabled

WATCH = "XCOMPAT_WATCH"
"""`module:function` that gives the `Watch` to use in place of the crash journal."""
_ANNOUNCED = "XCOMPAT_ANNOUNCED"
"""What a parent process has said, so that its workers do not repeat it."""


def protect() -> None:
    if is_disabled():
        return
    lending.borrow()  # The imports below may need it.
    from xcompat.launchers import crashes
    from xcompat.probing import cache
    from xcompat.startup import configure

    # A probe tells of its progress and of each change.
    quiet = bool(storage.files(cache.FOLDER, cache.report_name(cache.stack_key(), None)))
    chosen = os.environ.get(WATCH)
    configuration = configure(
        watch=pkgutil.resolve_name(chosen)() if chosen else crashes.start_watching(), quiet=quiet
    )
    summary = configuration.summary()
    if os.environ.get(_ANNOUNCED) != summary:
        os.environ[_ANNOUNCED] = summary
        for line in (*(configuration.policy.advice if quiet else ()), summary):
            say(line)
