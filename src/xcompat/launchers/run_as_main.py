"""Run a program as the `python` command would, from inside a Python that has already started."""

from __future__ import annotations

import os
import runpy
import sys
import types


def run_program(arguments: list[str], add_folder: bool) -> None:
    """`arguments` is `-m MODULE ...`, `-c CODE ...` or `SCRIPT ...`.

    `add_folder` is false where Python would not put the program's folder on the import path, as with -I.
    """
    mode = arguments[0]
    if add_folder:
        folders = {"-m": os.getcwd(), "-c": ""}
        sys.path.insert(0, folders.get(mode, os.path.dirname(os.path.realpath(mode))))
    sys.argv[:] = [mode, *arguments[2:]] if mode in ("-m", "-c") else arguments
    if mode == "-m":
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif mode == "-c":
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(arguments[1], "<string>", "exec"), vars(main))
    else:
        runpy.run_path(os.path.abspath(mode), run_name="__main__")
