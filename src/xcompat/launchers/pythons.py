"""Find the Python that an app uses, and reach one that ignores PYTHONPATH."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from xcompat.errors import XcompatError
from xcompat.process.dependencies import BOOT_FILE
from xcompat.text import decode, say

BOOT_PATH = "XCOMPAT_BOOT_FILE"

_PORTABLE_FOLDERS = ("python_embeded", "python_embedded", "system/python")
_OWN_FOLDERS = ("venv", ".venv", "env", *_PORTABLE_FOLDERS)  # xcompat.bat and xcompat.sh list them too.
_VENV_SETTING = re.compile(r'^\s*(?:set\s+"?|export\s+)?venv_dir="?([^"\r\n]+)', re.IGNORECASE | re.MULTILINE)
_PYTHON_NAME = re.compile(r"pythonw?[\d.]*t?(\.exe)?", re.IGNORECASE)
_OPTION = re.compile(r"-([^-cmWX]*)(?:([cmWX])(.*))?", re.DOTALL)
# It does nothing outside `xcompat run`, so a copy that outlives a power cut is harmless.
_PTH_LINE = (
    f"import os; os.environ.get('{BOOT_PATH}') and __import__('runpy').run_path(os.environ['{BOOT_PATH}'])\n"
)


def python_in(environment: Path) -> Path | None:
    names = ("Scripts/python.exe", "python.exe") if sys.platform == "win32" else ("bin/python", "python")
    return next((environment / name for name in names if os.path.isfile(environment / name)), None)


def _environments_of(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        settings = folder / ("webui-user.bat" if sys.platform == "win32" else "webui-user.sh")
        for name in reversed(_VENV_SETTING.findall(decode(settings.read_bytes()))):
            yield folder / name.strip()
    yield from (folder / name for name in _OWN_FOLDERS)
    yield from (folder.parent / name for name in _PORTABLE_FOLDERS)


def python_of(folder: Path) -> Path | None:
    """The Python that was set up for the app in `folder`."""
    return next(filter(None, map(python_in, _environments_of(folder))), None)


def python_for(folder: Path) -> str:
    """The app's own Python; else that of the active environment, if it has torch; else this one."""
    if own := python_of(folder):
        return str(own)
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        active = Path(os.environ.get(name) or sys.prefix)
        if any(active.glob("[Ll]ib/site-packages/torch")) or any(active.glob("lib/*/site-packages/torch")):
            if active == Path(sys.prefix):
                break
            return str(python_in(active) or sys.executable)
    return sys.executable


def check_version(python: Path) -> None:
    from packaging.version import Version  # Not above: an app's Python imports this module too.

    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):  # The app mends its own venv.
        asked = [str(python), "-I", "-S", "-c", "import sys; print('%d.%d' % sys.version_info[:2])"]
        version = subprocess.run(asked, capture_output=True, timeout=30).stdout.decode().strip()
        if Version(version) >= Version("3.10"):
            return
        raise XcompatError(f"{python} is Python {version}. Set the app up with Python 3.10 or later first.")


def is_python(program: str) -> bool:
    return _PYTHON_NAME.fullmatch(os.path.basename(program)) is not None


def is_embedded(python: Path) -> bool:
    """Whether a `._pth` file makes it ignore PYTHONPATH, as in the portable ComfyUI."""
    return any(python.parent.glob("python*._pth"))


class Arguments(NamedTuple):
    options: list[str]
    flags: str
    program: list[str]
    """`SCRIPT ...`, `-m MODULE ...` or `-c CODE ...`."""


def split_arguments(rest: list[str]) -> Arguments | None:
    """None if Python would run no program for them."""
    options: list[str] = []
    flags = ""
    while rest and rest[0].startswith("-"):
        option = _OPTION.fullmatch(rest[0])
        if option is None or rest[0] == "-":  # --version, or a program on stdin.
            return None
        letters, kind, value = option.groups()
        flags += letters
        if kind in ("c", "m"):
            options += [f"-{letters}"] if letters else []
            rest = [f"-{kind}", *([value] if value else []), *rest[1:]]
            break
        length = 2 if kind and not value else 1
        options, rest = options + rest[:length], rest[length:]
    runnable = rest and (len(rest) > 1 if rest[0] in ("-c", "-m") else os.path.exists(rest[0]))
    return Arguments(options, flags, rest) if runnable else None


def with_boot_script(command: list[str]) -> list[str]:
    """A Python command line that loads xcompat first, if PYTHONPATH would not see to that."""
    parts = split_arguments(command[1:])
    if parts and (set(parts.flags) & set("IES") or is_embedded(Path(command[0]))):
        return [command[0], *parts.options, str(BOOT_FILE), *parts.program]
    return command


@contextlib.contextmanager
def reaching_embedded(python: Path) -> Iterator[None]:
    """While this lasts, an embedded Python loads xcompat however it is started under `xcompat run`."""
    hook = python.parent / "Lib" / "site-packages" / "xcompat-run.pth"
    try:
        settings = "".join(decode(file.read_bytes()) for file in python.parent.glob("python*._pth"))
        if "import site" not in map(str.strip, settings.splitlines()):
            raise OSError("its ._pth file lacks the line 'import site'")
        hook.write_text(_PTH_LINE, encoding="ascii")
    except OSError as problem:
        say(
            f"{python} ignores PYTHONPATH and cannot be given a start-up file ({problem}). "
            "If a script starts it, it runs unprotected: use `xcompat install` on the app's folder."
        )
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            hook.unlink()
