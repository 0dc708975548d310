"""Environment variables that xcompat sets, kept apart from the user's own."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping

from xcompat.errors import UsageError

DEFAULT_TIMEOUT = 30.0
_OURS = "XCOMPAT_REPAIRED"
"""Lists our variables, so that the app's child processes can tell them from the user's too."""


def variable(name: str) -> str:
    """cmd.exe keeps the quotes and trailing spaces of `set NAME="value" `."""
    return os.environ.get(name, "").strip().strip('"')


def is_on(name: str) -> bool:
    return variable(name).lower() not in ("", "0", "false", "no", "off")


def is_disabled() -> bool:
    return is_on("XCOMPAT_DISABLE")


def case_timeout(given: float | None = None) -> float:
    text = (variable("XCOMPAT_TIMEOUT") or DEFAULT_TIMEOUT) if given is None else given
    try:
        seconds = float(text)
    except (TypeError, ValueError, OverflowError):
        seconds = 0
    if not 0 < seconds < float("inf"):
        name = "XCOMPAT_TIMEOUT" if given is None else "The timeout"
        raise UsageError(f"{name} is {text!r}. Give the seconds that one test may take, such as 30.")
    return seconds


def users_environment() -> dict[str, str]:
    ours = f";{os.environ.get(_OURS, '')};"  # Not split, since a Windows path list holds semicolons.
    return {
        name: value for name, value in os.environ.items() if name != _OURS and f";{name}={value};" not in ours
    }


class Origin:
    """The variables and the import path as they are now, for children that start later."""

    def __init__(self) -> None:
        self.environment = users_environment()
        self.import_path = [os.path.abspath(str(entry)) for entry in sys.path]


def set_variables(variables: Mapping[str, str]) -> Callable[[], None]:
    """Returns the function that puts the old values back."""
    new = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    if new:
        new[_OURS] = ";".join([*filter(None, [os.environ.get(_OURS)]), *map("=".join, new.items())])
    before = {name: os.environ.get(name) for name in new}
    os.environ.update(new)

    def restore() -> None:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    return restore
