"""Inside the app, as it imports torch: learn from its last crash, then configure with a journal."""

from __future__ import annotations

import os
import pkgutil

from xcompat.launchers import lending

WATCH = "XCOMPAT_WATCH"
"""`module:function` that gives the `Watch` to use in place of the crash journal."""


def disabled() -> bool:
    return os.environ.get("XCOMPAT_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


def protect() -> None:
    if disabled():
        return
    lending.borrow()  # The imports below may need it.
    from xcompat.launchers import crashes
    from xcompat.startup import configure

    chosen = os.environ.get(WATCH)
    configure(watch=pkgutil.resolve_name(chosen)() if chosen else crashes.start_watching())
