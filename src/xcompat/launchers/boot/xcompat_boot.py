"""Brings xcompat into any Python, without the packages that are installed beside it.

sitecustomize.py imports this file, an installed hook runs it by path, and a Python that ignores PYTHONPATH
runs it as a script in front of the real program. Every pip child of an app pays for what it imports.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _is_here(entry: str) -> bool:
    return str(entry).endswith("boot") and os.path.realpath(entry) == os.path.realpath(_HERE)


def _import_xcompat() -> None:
    root = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    sys.path.insert(0, root)
    try:
        __import__("xcompat")
    finally:
        sys.path.remove(root)


_script_folder_leads = any(map(_is_here, sys.path[:1]))
sys.path[:] = [entry for entry in sys.path if not _is_here(entry)]
_import_xcompat()

from xcompat.launchers.torch_import import protect_on_import  # noqa: E402

protect_on_import()
if __name__ == "__main__":
    from xcompat.launchers.run_as_main import run_program

    run_program(sys.argv[1:], _script_folder_leads)
