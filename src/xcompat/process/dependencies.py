"""Lend xcompat's dependencies to an app's Python that lacks them, or find them inside its pip."""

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
IMPORT_XCOMPAT = (
    f"import sys; sys.path.insert(0, {str(BOOT_FILE.parents[3])!a}); import xcompat; del sys.path[0]"
)
"""Code that imports this copy in any Python, without the packages that are installed beside it."""

_DEPENDENCIES = ("charset_normalizer", "filelock", "packaging", "platformdirs")


def offer() -> str:
    """The value of `LENT` that points at this Python's copies."""
    specs = filter(None, map(find_spec, _DEPENDENCIES))
    return json.dumps({spec.name: str(Path(spec.origin).parents[1]) for spec in specs if spec.origin})


def _vendored() -> list[str]:
    """Nobody lends to a clone among an app's extensions, but these two carry packaging and platformdirs."""
    specs = (PathFinder.find_spec(name) for name in ("setuptools", "pip"))
    return [str(Path(spec.origin).with_name("_vendor")) for spec in specs if spec and spec.origin]


class _LastResort:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        # Some builds of charset-normalizer keep compiled code beside the package. Other Pythons use its source.
        if name not in _DEPENDENCIES and not name.endswith("__mypyc"):
            return None
        folders = json.loads(os.environ.get(LENT) or "{}")
        # A hook from an earlier release names fewer packages, and the newer ones lie beside those.
        lent = [folders[name]] if name in folders else list(folders.values())
        return PathFinder.find_spec(name, [*lent, *_vendored()])


def borrow() -> None:
    """Make what is on offer importable, behind the app's own copies."""
    sys.meta_path.append(_LastResort())
