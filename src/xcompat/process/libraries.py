"""Load native libraries for good, as the apps do."""

import os
import sys
from collections.abc import Iterable

_LOAD_WITH_ALTERED_SEARCH_PATH = 8


def load_library(path: str) -> int:
    """Returns its handle. Raises OSError."""
    import ctypes

    if sys.platform != "win32":
        return ctypes.CDLL(path, os.RTLD_GLOBAL)._handle
    if not os.path.isabs(path):
        return ctypes.CDLL(path, winmode=0)._handle
    try:
        return ctypes.CDLL(path)._handle
    except OSError:  # Like torch, look in PATH for what it depends on.
        return ctypes.CDLL(path, winmode=_LOAD_WITH_ALTERED_SEARCH_PATH)._handle


def load_libraries(paths: Iterable[str]) -> dict[str, str]:
    """Load each library in turn. Returns the loader's error for those that would not load."""
    errors = {}
    for path in paths:
        try:
            load_library(path)
        except OSError as error:
            errors[path] = str(error)
    return errors
