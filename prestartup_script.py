"""ComfyUI runs this before it imports torch, when this folder is in its custom_nodes."""

import os
import runpy
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
os.environ["XCOMPAT_APP_FOLDER"] = os.path.dirname(os.path.dirname(_HERE))
# A hook may have started another copy, of another version. That one stays in charge.
_PACKAGE = next(
    iter(getattr(sys.modules.get("xcompat"), "__path__", ())), os.path.join(_HERE, "src", "xcompat")
)
runpy.run_path(os.path.join(_PACKAGE, "launchers", "boot", "xcompat_boot.py"))
