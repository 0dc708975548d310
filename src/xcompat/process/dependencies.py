"""Lend xcompat's pure-Python dependencies to an app's Python that lacks them."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

LENT = "XCOMPAT_LENT"
"""JSON: for each package on loan, the folder that holds it."""
BOOT_FILE = Path(__file__).absolute().parents[1] / "launchers" / "boot" / "xcompat_boot.py"

_DEPENDENCIES = ("filelock", "platformdirs")


def offer() -> str:
    """The value of `LENT` that points at this Python's copies."""
    specs = filter(None, map(find_spec, _DEPENDENCIES))
    return json.dumps({spec.name: str(Path(spec.origin).parents[1]) for spec in specs if spec.origin})


class _LastResort:
    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def borrow() -> None:
    """Make what is on offer importable, behind the app's own copies."""
    sys.meta_path.append(_LastResort(json.loads(os.environ.get(LENT) or "{}")))
