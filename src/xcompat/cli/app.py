"""The `xcompat` command."""

from __future__ import annotations

import errno
import importlib
import io
import os
import pkgutil
import sys
from typing import Annotated, Any

import typer
import typer.core

from xcompat import __version__
from xcompat.cli import arguments, commands
from xcompat.errors import UsageError, XcompatError
from xcompat.text import say


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"xcompat {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find what is broken in this machine's GPU stack, and keep PyTorch apps off it.

    Start with: xcompat probe --app FOLDER, where FOLDER holds your app.
    """


_EPILOG = """`xcompat COMMAND --help` explains one command.

\b
Variables:
  XCOMPAT_DISABLE=1   Probe nothing and change nothing.
  XCOMPAT_SETTINGS    The settings file, instead of xcompat.ini.
  XCOMPAT_CACHE_DIR   Where results are stored.
  XCOMPAT_TIMEOUT     Seconds that one test may take.

The manual is the docs folder of xcompat's source. Begin with docs/apps.md."""


class _Command(typer.core.TyperCommand):
    """typer would wrap an argument's name in more brackets, and list it with its Python type."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [
            "[OPTIONS]",
            *(str(each.metavar) for each in self.params if each.param_type_name == "argument"),
        ]


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(epilog=_EPILOG)(_root)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    for command in app.registered_commands:
        command.cls = _Command
    return app


def _words() -> list[str]:
    typed = sys.argv[1:]
    return [*typed[1:2], "--help"] if typed[:1] == ["help"] else arguments.mended(typed)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # Legacy code pages lack letters that names and logs use.
    try:
        try:
            build_app()(_words(), prog_name="xcompat")  # Left to click, * and %X% expand on Windows.
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except XcompatError as error:
        say(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        if error.errno != (errno.EINVAL if sys.platform == "win32" else errno.EPIPE):  # The reader has left.
            say(f"The system refused: {error}. Check the path, its permissions and the free space.")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        sys.exit(1)
