"""The GPU variables that an app or its start script sets, kept so that `--app` meets the same stack."""

import hashlib
import os
import sys

from xcompat.credentials import redacted
from xcompat.store import cache
from xcompat.store.reports import KEPT_FILES, stack_variables
from xcompat.variables import users_environment

_FOLDER = "apps"


def _name(python: str) -> str:
    folder = os.path.normcase(os.path.realpath(os.path.dirname(python)))
    return f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:24]}.json"


def remember() -> None:
    name, found = _name(sys.executable), stack_variables(users_environment())
    variables = {key: value for key, value in redacted(found).items() if value == found[key]}
    if (cache.load(_FOLDER, name) or {}) != variables:
        cache.store(_FOLDER, name, variables, KEPT_FILES)


def missing_here(python: str) -> dict[str, str]:
    """Those of that Python's last protected start. A variable that is set here wins."""
    stored = cache.load(_FOLDER, _name(python))
    pairs = stored.items() if isinstance(stored, dict) else ()
    return {name: value for name, value in pairs if name not in os.environ and isinstance(value, str)}
