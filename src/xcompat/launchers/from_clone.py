"""The commands from a copy of the repository, in a Python whose packages must stay as they are."""

import contextlib
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from xcompat.errors import XcompatError
from xcompat.launchers import adapters, pythons
from xcompat.process import dependencies
from xcompat.store.cache import writable_dir
from xcompat.text import listing, say

NEEDED = {"charset-normalizer": "2.0.4", "rich": "12", "typer": "0.9"}
"""What the commands need and pip does not vendor, with pyproject.toml's lower bounds."""


def _lacking() -> list[str]:
    from packaging.version import Version

    def is_present(name: str) -> bool:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return Version(metadata.version(name)) >= Version(NEEDED[name])
        return False

    return [name for name in NEEDED if not is_present(name)]


def _fetch(names: list[str], folder: Path) -> None:
    say(f"downloading {listing(names)} into {folder}, once. Your app's own packages stay as they are.")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = os.path.join(scratch, "packages")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        options = ["--no-warn-conflicts", "--no-user", "--only-binary=:all:", "--target", draft]
        wanted = [f"{name}>={NEEDED[name]}" for name in names]
        done = subprocess.run([*pip, *options, *wanted], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise XcompatError(
                f"The download failed: {done.stderr.strip().rpartition(os.linesep[-1])[2].rstrip('.')}. "
                "Check the connection, or set XCOMPAT_PYTHON to a Python that has pip. "
                "The app's protection does not need this download."
            )
        with contextlib.suppress(OSError):  # Another command was quicker.
            os.rename(draft, folder)


def _provide() -> None:
    dependencies.borrow()
    if not (names := _lacking()):
        return
    if (parent := writable_dir("packages")) is None:
        raise XcompatError(f"There is nowhere to keep {listing(names)}. Set XCOMPAT_CACHE_DIR to a folder.")
    folder = parent / "-".join([str(sys.implementation.cache_tag), *names])
    if not folder.is_dir():
        _fetch(names, folder)
    sys.path.insert(0, str(folder))


def _about(app: Path, typed: list[str]) -> list[str]:
    """A command that looks at a machine looks at the app's. A later --app outranks this one."""
    reads_a_saved_probe = any(word.lower().endswith(".json") for word in typed)
    if typed[:1] in (["detect"], ["probe"]) or (typed[:1] == ["report"] and not reads_a_saved_probe):
        return [typed[0], "--app", str(app), *typed[1:]]
    return typed


def prepare(clone: str) -> None:
    """Make the commands importable, and point them at the app that `clone` is an extension of."""
    try:
        _provide()
    except (XcompatError, OSError, ImportError) as error:
        say(f"the commands cannot start. {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    above = Path(clone).parent.parent
    if adapters.adapter_of(above) and pythons.python_of(above) and not os.environ.get("XCOMPAT_PYTHON"):
        sys.argv[1:] = _about(above, sys.argv[1:])
