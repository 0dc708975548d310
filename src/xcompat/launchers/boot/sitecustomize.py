"""Brings xcompat into any Python, without the packages that are installed beside it.

Python imports this file at start-up when its folder is on PYTHONPATH. An installed hook runs it by path,
and a Python that ignores PYTHONPATH runs it as a script, in front of the real program.
Every pip child of an app pays for what is imported here.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _import_xcompat() -> None:
    root = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    sys.path.insert(0, root)
    try:
        __import__("xcompat")
    finally:
        sys.path.remove(root)


def _run_the_shadowed_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as missing:
        if missing.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_script_folder_leads = bool(sys.path) and os.path.realpath(sys.path[0]) == os.path.realpath(_HERE)
sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_HERE)]
try:
    _import_xcompat()
    __import__("xcompat.launchers.arming", fromlist=["arm"]).arm()
finally:
    if __name__ == "sitecustomize":
        _run_the_shadowed_sitecustomize()

if __name__ == "__main__":
    from xcompat.launchers.program import run_program

    run_program(sys.argv[1:], _script_folder_leads)
