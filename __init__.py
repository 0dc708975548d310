"""This folder as a node pack of ComfyUI or InvokeAI. The package itself is src/xcompat."""

import os
import runpy
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
NODE_CLASS_MAPPINGS = {}  # ComfyUI warns of a node pack without this.

if __name__ == "xcompat":  # The folder has the package's name, and must not hide it.
    del sys.modules[__name__]
    sys.path.insert(0, os.path.join(_HERE, "src"))
    __import__("xcompat")
    del sys.path[0]
if "invokeai" in sys.modules:
    runpy.run_path(os.path.join(_HERE, "prestartup_script.py"))
if "folder_paths" in sys.modules:
    _node_pack = os.path.join(_HERE, "src", "xcompat", "launchers", "node_pack.py")
    WEB_DIRECTORY = runpy.run_path(_node_pack)["WEB_DIRECTORY"]
