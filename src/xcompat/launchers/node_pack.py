"""What ComfyUI imports as xcompat's node pack. The copy of xcompat that protects the app gives the panel."""

import contextlib
import pkgutil

NODE_CLASS_MAPPINGS: dict[str, type] = {}  # ComfyUI warns of a node pack without this.
WEB_DIRECTORY = None

with contextlib.suppress(ImportError):  # That copy is from before the panel, or was reported missing.
    WEB_DIRECTORY = pkgutil.resolve_name("xcompat.panel.comfyui:attach")()
