"""The errors and warnings that users see. Each message names the cause and the next step."""

import contextlib
import warnings


class XcompatError(Exception):
    """Something stopped xcompat. The command line exits with 1."""


class UsageError(XcompatError, ValueError):
    """An argument, a variable or an input file is wrong. The command line exits with 2."""


class XcompatWarning(UserWarning):
    """xcompat worked around something, or could not, and the app goes on."""


def warn(message: str, stacklevel: int = 2) -> None:
    with contextlib.suppress(XcompatWarning):  # Not even `-W error` may stop the app.
        warnings.warn(message, XcompatWarning, stacklevel=stacklevel + 1)
