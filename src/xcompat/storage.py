"""Where xcompat keeps files, and how it writes them so that a reader never sees half of one."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any


def cache_dirs() -> list[Path]:
    """The cache folder, then the one that stands in when the first cannot be written."""
    if chosen := os.environ.get("XCOMPAT_CACHE_DIR"):
        return [Path(os.path.abspath(os.path.expanduser(chosen)))]
    import platformdirs

    usual = Path(platformdirs.user_cache_dir("xcompat", appauthor=False))
    if sys.platform == "win32":
        return [usual]
    spare = Path(os.environ.get("TMPDIR") or "/tmp", f"xcompat-{os.getuid()}")
    with contextlib.suppress(OSError):
        if spare.lstat().st_uid != os.getuid():  # Another user's verdicts must not steer this one's app.
            return [usual]
    return [usual, spare]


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
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def load(folder: str, name: str) -> Any:
    """A stored JSON value, or None if it is missing or torn."""
    for root in reversed(cache_dirs()):  # A spare copy exists only if the usual one could not be updated.
        with contextlib.suppress(OSError, ValueError, RecursionError):
            return json.loads((root / folder / name).read_bytes())
    return None


def store(folder: str, name: str, value: Any) -> bool:
    """Store a JSON value; False if there is nowhere to write it."""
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
    return True
