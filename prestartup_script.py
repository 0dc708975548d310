"""ComfyUI runs this before it imports torch, when this folder is in its custom_nodes."""

import os
import runpy

_HERE = os.path.dirname(os.path.abspath(__file__))
os.environ["XCOMPAT_APP_FOLDER"] = os.path.dirname(os.path.dirname(_HERE))
runpy.run_path(os.path.join(_HERE, "src", "xcompat", "launchers", "boot", "xcompat_boot.py"))
