"""The apps that `xcompat install` knows, and where each lets an extension run first."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from xcompat.errors import UsageError
from xcompat.text import decode


@dataclass(frozen=True)
class Adapter:
    name: str
    markers: tuple[str, ...]
    """Paths that are all present in this app's folder."""
    extensions: Callable[[Path], Path]
    """From the app's folder to the one that it loads extensions from."""
    entry: str
    """The file of an extension that the app runs first."""
    before_torch: bool = False
    """Whether that is early enough to set the variables that GPU libraries read as they load."""
    other_files: Mapping[str, str] = field(default_factory=dict)


def _comfyui(name: str, *markers: str) -> Adapter:
    init = {"__init__.py": "NODE_CLASS_MAPPINGS = {}  # ComfyUI warns of a node pack without this.\n"}
    markers, entry = ("main.py", "comfy", *markers), "prestartup_script.py"
    return Adapter(
        name, markers, lambda app: app / "custom_nodes", entry, before_torch=True, other_files=init
    )


def _webui(name: str, *markers: str) -> Adapter:
    return Adapter(name, ("launch.py", "modules", *markers), lambda app: app / "extensions", "preload.py")


def _invokeai_nodes(root: Path) -> Path:
    settings = decode((root / "invokeai.yaml").read_bytes())
    moved = re.search(
        r"""^custom_nodes_dir:[ \t]*(?:"(.+)"|'(.+)'|([^#\s].*?)(?=\s+#|\s*$))""", settings, re.M
    )
    if moved is None:
        return root / "nodes"
    return root / (moved[1].replace("\\\\", "\\") if moved[1] else moved[2] or moved[3])


# A fork comes before the app whose files it also has.
ADAPTERS = (
    _comfyui("ComfyUI-Zluda", "comfy/customzluda"),
    _comfyui("ComfyUI"),
    _webui("SD.Next", "installer.py"),
    _webui("Forge", "modules_forge"),
    _webui("Stable Diffusion web UI (amdgpu)", "webui.py", "modules/zluda_installer.py"),
    _webui("Stable Diffusion web UI", "webui.py"),
    Adapter("InvokeAI", ("invokeai.yaml",), _invokeai_nodes, "__init__.py"),
)
_INSIDE_PORTABLE_PACKAGES = ("ComfyUI", "webui")
PATH_ADVICE = "Check its spelling. Put a path with spaces in quotes, with no \\ before the closing one."


def existing(given: str | Path) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist. {PATH_ADVICE}")
    return path


def app_at(path: Path) -> tuple[Adapter, Path] | None:
    """The app that `path` is, holds or is a part of, and its own folder."""
    package = path.parent if path.suffix.lower() == ".bat" else path  # A portable one has it one level down.
    for place in (path, *(package / name for name in _INSIDE_PORTABLE_PACKAGES), *path.parents[:2]):
        for adapter in ADAPTERS:
            with contextlib.suppress(OSError):
                if all((place / marker).exists() for marker in adapter.markers):
                    return adapter, place
    return None


def recognise(given: Path) -> tuple[Adapter, Path]:
    folder = existing(given)
    if found := app_at(folder):
        return found
    raise UsageError(
        f"No app that xcompat knows is in {folder}. Give the folder that holds ComfyUI's main.py, the "
        "launch.py of Stable Diffusion web UI, Forge or SD.Next, or InvokeAI's invokeai.yaml. "
        "Start any other app with: xcompat run -- COMMAND"
    )
