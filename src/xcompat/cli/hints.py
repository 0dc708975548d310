"""Commands for a user to type next, about the same Python as the last one."""

import shlex
import subprocess
import sys

from xcompat.text import printable

OWN_PYTHON = "This is about xcompat's own Python. For an app that has another, add `--app FOLDER`."


def quoted(word: str) -> str:
    return printable(subprocess.list2cmdline([word]) if sys.platform == "win32" else shlex.quote(word))


def command(words: str, app: str | None) -> str:
    return f"`xcompat {words}{f' --app {quoted(app)}' if app else ''}`"
