"""What xcompat.bat and xcompat.sh run: the `xcompat` command, in a Python that has not installed it."""

import os
import runpy
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_SOURCE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))

if sys.hexversion < 0x030A0000:
    sys.stderr.write("xcompat: this Python is older than 3.10. Set XCOMPAT_PYTHON to a newer one.\n")
    sys.exit(2)
sys.path[:] = [_SOURCE, *(entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_HERE))]
__import__("xcompat")
del sys.path[0]

from xcompat.launchers.from_clone import prepare  # noqa: E402

prepare(os.path.dirname(_SOURCE))
runpy.run_module("xcompat")
