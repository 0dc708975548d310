"""Where the scripts in .ci/rigs/ leave what they build. For tests with the `rig` marker."""

import os
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"
_HOME = Path(os.environ.get("XCOMPAT_RIGS") or Path.home() / ".cache" / "xcompat-rigs")


def folder(rig):
    """A missing rig fails the test: whoever selects `-m rig` must not get a quiet pass."""
    if (reason := _HOME / rig / "unavailable").exists():  # Its script ran, and its packages are gone.
        pytest.skip(reason.read_text().strip())
    if not (_HOME / rig / "ready").exists():
        pytest.fail(f"the {rig} rig is not built: run .ci/rigs/{rig}.sh", pytrace=False)
    return _HOME / rig


def python(rig):
    """The interpreter of 'wine', 'old-torch' or 'python313'. Put SOURCE on its PYTHONPATH."""
    return folder(rig) / ("python" if rig == "wine" else "bin/python")


def wine_path(path):
    """A path of this machine, as programs under Wine see it."""
    return "Z:" + str(Path(path).resolve()).replace("/", "\\")
