"""What `--app PATH` stands for: an app's Python, and the folders that it works in."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from xcompat.errors import UsageError
from xcompat.launchers import apps, pythons


@dataclass(frozen=True)
class Target:
    python: Path
    folder: Path | None = None
    """The app's own, if it is known."""

    @property
    def start_folder(self) -> Path | None:
        """A portable ComfyUI is started from the folder above it."""
        is_portable = self.folder and self.python.parent.parent == self.folder.parent
        return self.python.parent.parent if is_portable else self.folder


def _owner_of(python: Path) -> Path | None:
    folder = next((each for each in python.parents[:3] if pythons.python_of(each) == python), None)
    # The folder of a portable Python also passes for its owner, since it lies beside the app.
    if folder is not None and folder == python.parent:
        folder = folder.parent
    found = apps.app_at(folder) if folder else None
    return found[1] if found and pythons.python_of(found[1]) == python else folder


def find(given: str) -> Target:
    """`given` is a Python, a virtual environment, a known app, or any folder or script with one beside it."""
    if not given:
        raise UsageError("--app is empty. Give it the app's folder, or its Python.")
    path = apps.existing(given)
    python = path if os.path.isfile(path) and pythons.is_python(path.name) else pythons.python_in(path)
    if python:
        return Target(python, _owner_of(python))
    found = apps.app_at(path)
    for folder in (*(found[1:] if found else ()), path if path.is_dir() else path.parent):
        if python := pythons.python_of(folder):
            return Target(python, folder)
    raise UsageError(
        f"Found no venv, .venv or portable Python for {path}. Give --app the Python that starts the app, "
        "or start the app once so that it makes its own."
    )
