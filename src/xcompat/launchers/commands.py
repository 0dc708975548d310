"""Turn what a user typed after `xcompat run --` into something that the system can start."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from xcompat.errors import UsageError
from xcompat.launchers import pythons

_PERCENT = "XCOMPAT_PERCENT"


@dataclass(frozen=True)
class Command:
    arguments: list[str] | str
    """A string is a finished Windows command line."""
    python: Path | None = None
    """The Python that it is expected to start."""
    is_script: bool = False
    """A shell or batch script, whose exit code may not be the app's."""
    variables: dict[str, str] = field(default_factory=dict)


def resolve(typed: Sequence[str]) -> Command:
    if not typed or not typed[0]:
        raise UsageError("Name the app to run, for example: xcompat run -- python main.py")
    name, arguments = typed[0], list(typed[1:])
    if name.startswith("-"):
        return _python_command([pythons.python_for(Path.cwd()), *typed])
    path = _locate(name)
    suffix = path.suffix.lower()
    if suffix in (".py", ".pyw", ".pyz"):
        return _python_command([pythons.python_for(path.parent), str(path), *arguments])
    if pythons.is_python(name):
        return _python_command([str(path), *arguments])
    python = pythons.python_of(path.parent)
    if suffix in (".bat", ".cmd"):
        if sys.platform != "win32":
            raise UsageError(f"{name} is a Windows batch file. Run the app's .sh or .py file here.")
        return Command(batch_command_line(path, arguments), python, True, {_PERCENT: "%"})
    if suffix == ".sh":
        return Command([*_shell_for(path), str(path), *arguments], python, True)
    if suffix == ".ps1":
        shell = shutil.which("pwsh") or "powershell"
        return Command([shell, "-File", str(path), *arguments], python, True)
    return Command([str(path), *arguments])


def _python_command(command: list[str]) -> Command:
    return Command(pythons.with_boot_script(command), Path(command[0]))


def _locate(name: str) -> Path:
    """A script in this folder comes before PATH; a bare program name does not."""
    here = name if os.path.isfile(name) else None
    found = (here if Path(name).suffix else None) or shutil.which(name) or here
    if found:
        return Path(found).absolute()
    if os.path.isdir(name):
        raise UsageError(
            f"{name} is a folder. Name the file that starts the app, such as main.py or webui.sh."
        )
    raise UsageError(f"Cannot find {name}. Check its spelling, or give its full path.")


def _shell_for(script: Path) -> list[str]:
    """Nothing if the script can start itself. Unpacking a zip file drops the permission for that."""
    if sys.platform != "win32" and os.access(script, os.X_OK):
        with script.open("rb") as file:
            if file.read(2) == b"#!":
                return []
    return [shutil.which("bash") or "sh"]


def batch_command_line(script: Path, arguments: Sequence[str]) -> str:
    """Quoted for cmd.exe, which would otherwise act on &, | and % in paths and arguments."""

    def quote(word: str) -> str:
        if "\n" in word or "\r" in word:
            raise UsageError("A batch file cannot be given an argument with a line break. Remove it.")
        if re.fullmatch(r"[\w\-+./:\\@=,*?~]+", word):
            return word
        # cmd.exe has no escape for %, but it does not look again at the value of a variable.
        word = re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""').replace("%", f"%{_PERCENT}%")
        return f'"{word}"'

    program = str(script).replace("%", f"%{_PERCENT}%")
    line = " ".join([f'"{program}"', *map(quote, arguments)])
    return f'"{os.environ.get("COMSPEC", "cmd.exe")}" /d /s /c "{line}"'
