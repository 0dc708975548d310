"""What every Python under `xcompat run` does at start-up: wait for torch, and nothing else."""

import os
import sys

from xcompat.importing import when_imported

RUN_FOLDER = "XCOMPAT_RUN_FOLDER"
"""The private folder of the `xcompat run` above this process."""
BOOTED = "booted"
"""Appears in that folder once any Python has loaded xcompat."""

_waiting = False


def protect_on_import() -> None:
    """Protect this process when it imports torch, or now if it has. A second call does nothing."""
    global _waiting
    if _waiting:
        return
    _waiting = True
    if folder := os.environ.get(RUN_FOLDER):
        try:  # noqa: SIM105 - contextlib is too slow to import here.
            os.close(os.open(os.path.join(folder, BOOTED), os.O_CREAT | os.O_WRONLY, 0o600))
        except OSError:
            pass
    when_imported("torch", before=_protect)


def _protect() -> None:
    from xcompat.text import say

    if sys.hexversion < 0x030A0000:
        say(f"the app runs unprotected: it uses Python {sys.version.split()[0]}, and xcompat needs 3.10.")
        return
    try:
        from xcompat.launchers.app_startup import protect

        protect()
    except KeyboardInterrupt as interrupt:
        say("stopped. The tests that are left will run at the next start.")
        _end_without_a_traceback(interrupt)
        raise
    except Exception as error:
        say(f"the app runs unprotected, because xcompat failed ({type(error).__name__}: {error}).")


def _end_without_a_traceback(interrupt: KeyboardInterrupt) -> None:
    usual = sys.excepthook
    sys.excepthook = lambda kind, error, trace: None if error is interrupt else usual(kind, error, trace)
