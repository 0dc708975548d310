"""The errors and warnings that users see. Each message names the cause and the next step."""


class XcompatError(Exception):
    """Something stopped xcompat. The command line exits with 1."""


class UsageError(XcompatError, ValueError):
    """An argument, a variable or an input file is wrong. The command line exits with 2."""


class XcompatWarning(UserWarning):
    """xcompat worked around something, or could not, and the app goes on."""
