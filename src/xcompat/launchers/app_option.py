"""What `--app PATH` stands for: an app's Python, and the folders that it works in."""

import os
from pathlib import Path

from xcompat.errors import UsageError
from xcompat.launchers import adapters, pythons
from xcompat.launchers.app_startup import settings_variable
from xcompat.process.jobs import Interpreter
from xcompat.store import app_variables
from xcompat.text import listing, say
from xcompat.variables import variable


def _owner_of(python: Path) -> Path | None:
    folder = next((each for each in python.parents[:3] if pythons.python_of(each) == python), None)
    # The folder of a portable Python also passes for its owner, since it lies beside the app.
    if folder is not None and folder == python.parent:
        folder = folder.parent
    found = adapters.app_at(folder) if folder else None
    return found[1] if found and pythons.python_of(found[1]) == python else folder


def _find(given: str) -> tuple[Path, Path | None]:
    """The Python, and the app's own folder if that is known."""
    if not given:
        raise UsageError("--app is empty. Give it the app's folder, or its Python.")
    path = adapters.existing(given)
    python = path if os.path.isfile(path) and pythons.is_python(path.name) else pythons.python_in(path)
    if python:
        return python, _owner_of(python)
    found = adapters.app_at(path)
    for folder in (*(found[1:] if found else ()), path if path.is_dir() else path.parent):
        if python := pythons.python_of(folder):
            return python, folder
    raise UsageError(
        f"Found no venv, .venv or portable Python for {path}. Give --app the Python that starts the app, "
        "or start the app once so that it makes its own."
    )


def interpreter_of(app: str | None) -> Interpreter | None:
    """`app` is a Python, a virtual environment, a known app, or any folder or script with one beside it."""
    if app is None:
        return None
    python, folder = _find(app)
    pythons.check_version(python)
    # A portable ComfyUI is started from the folder above it, and with -s.
    start = folder.parent if folder and python.parent.parent == folder.parent else folder
    if remembered := app_variables.missing_here(str(python)):
        say(f"Using {listing(sorted(remembered))} as at the app's last start.")
    variables = {**remembered, **os.environ, **settings_variable(str(start or os.curdir), str(folder or ""))}
    for name in filter(variable, ("XCOMPAT_CACHE_DIR", "XCOMPAT_SETTINGS")):  # The job runs elsewhere.
        variables[name] = os.path.abspath(os.path.expanduser(variable(name)))
    options = ("-s",) if pythons.is_embedded(python) else ()
    return Interpreter(str(python), str(start) if start else None, variables, options)
