"""Where xcompat keeps files, and how it writes them so that a reader never sees half of one."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from pathlib import Path

from xcompat.variables import variable

TYPE_CHECKING = False  # A warm configure() imports this module, and typing is slow to import.
if TYPE_CHECKING:
    from typing import Any, Literal

_REPLACE_TRIES = 10


def user_folder(kind: Literal["cache", "config"]) -> Path:
    """Relative, and so of no use, for a user with no home."""
    if sys.platform == "linux":  # Importing platformdirs would take a fifth of a warm configure().
        base = variable(f"XDG_{kind.upper()}_HOME")
        return Path(base if os.path.isabs(base) else os.path.expanduser(f"~/.{kind}"), "xcompat")
    import platformdirs

    find = platformdirs.user_cache_dir if kind == "cache" else platformdirs.user_config_dir
    return Path(find("xcompat", appauthor=False))


def cache_dirs() -> list[Path]:
    """The cache folder, then the one that stands in when the first cannot be written."""
    if chosen := variable("XCOMPAT_CACHE_DIR"):
        return [Path(os.path.abspath(os.path.expanduser(chosen)))]
    usual = user_folder("cache")
    if sys.platform == "win32":
        return [usual]
    spare = Path(os.environ.get("TMPDIR") or "/tmp", f"xcompat-{os.getuid()}")
    with contextlib.suppress(OSError):
        if spare.lstat().st_uid != os.getuid():  # Another user's verdicts must not steer this one's app.
            return [usual]
    return [usual, spare] if usual.is_absolute() else [spare]


def writable_dir(name: str) -> Path | None:
    """The folder `name` inside the cache, created, or None where nothing can be written."""
    for root in cache_dirs():
        with contextlib.suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (root / name).mkdir(exist_ok=True)
            if os.access(root / name, os.W_OK):
                return root / name
    return None


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        for tries_left in reversed(range(_REPLACE_TRIES)):
            try:
                return os.replace(draft, path)
            except PermissionError:  # Windows refuses while a reader or a virus scanner has the file open.
                if sys.platform != "win32" or not tries_left:
                    raise
                time.sleep(0.05)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def load(folder: str, name: str) -> Any:
    """A stored JSON value, or None if it is missing or torn."""
    for root in reversed(cache_dirs()):  # A spare copy exists only if the usual one could not be updated.
        with contextlib.suppress(OSError, ValueError, RecursionError):
            return json.loads((root / folder / name).read_bytes())
    return None


def files(folder: str, prefix: str = "") -> list[Path]:
    """The stored files whose names begin with `prefix`."""
    found: list[Path] = []
    for root in cache_dirs():
        with contextlib.suppress(OSError):
            names = sorted(os.listdir(root / folder))
            found += (
                root / folder / each for each in names if each.startswith(prefix) and each.endswith(".json")
            )
    return found


def remove(folder: str, name: str) -> None:
    for root in cache_dirs():
        with contextlib.suppress(OSError):
            (root / folder / name).unlink()


def store(folder: str, name: str, value: Any, keep: int = 0) -> bool:
    """Store a JSON value; False if there is nowhere to write it. With `keep`, only so many files stay."""
    place = writable_dir(folder)
    if place is None:
        return False
    try:
        write_atomically(place / name, json.dumps(value, separators=(",", ":")))
    except OSError:
        return False
    for root in cache_dirs():
        if root != place.parent:
            with contextlib.suppress(OSError):
                (root / folder / name).unlink()
    with contextlib.suppress(OSError):
        for old in sorted(place.glob("*.json"), key=os.path.getmtime)[:-keep] if keep else ():
            old.unlink()
    return True
