"""`xcompat run` puts this folder on PYTHONPATH, so that each Python loads xcompat as it starts."""

import sys


def _run_the_shadowed_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as missing:
        if missing.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        # A finder that it has put in front of ours may find torch without asking the others.
        sys.meta_path.sort(key=lambda finder: type(finder).__module__ != "xcompat.importing")


try:
    __import__("xcompat_boot")  # The first thing that it does is to take this folder off the import path.
finally:
    _run_the_shadowed_sitecustomize()
