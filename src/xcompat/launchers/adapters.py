"""The apps that `xcompat install` knows, and where each lets an extension run first."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from xcompat.errors import UsageError
from xcompat.text import decode, listing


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
    """Each with the file of this folder that it is a copy of."""


def _comfyui(name: str, *markers: str) -> Adapter:
    pack = {"__init__.py": "node_pack.py"}
    return Adapter(name, markers, lambda app: app / "custom_nodes", "prestartup_script.py", True, pack)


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
    _comfyui("ComfyUI-Zluda", "main.py", "comfy/customzluda"),
    _comfyui("ComfyUI", "main.py", "comfy"),
    _comfyui("ComfyUI Desktop", ".venv", "custom_nodes", "models"),  # Its code is kept elsewhere.
    _webui("SD.Next", "installer.py"),
    _webui("Forge", "modules_forge"),
    _webui("Stable Diffusion web UI (amdgpu)", "webui.py", "modules/zluda_installer.py"),
    _webui("Stable Diffusion web UI", "webui.py"),
    Adapter("InvokeAI", ("invokeai.yaml",), _invokeai_nodes, "__init__.py"),
)
_INSIDE_A_PACKAGE = ("ComfyUI", "webui", "app")
"""Where the portable downloads and Pinokio keep one app."""
_INSIDE_A_MANAGER = ("Data/Packages/*", "Packages/*", "api/*/app")
"""Where Stability Matrix and Pinokio keep all of theirs."""
PATH_ADVICE = "Check its spelling. Put a path with spaces in quotes, with no \\ before the closing one."


def existing(given: str | Path) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist. {PATH_ADVICE}")
    return path


def adapter_of(folder: Path) -> Adapter | None:
    return next((each for each in ADAPTERS if all(os.path.exists(folder / m) for m in each.markers)), None)


def _apps_among(places: Iterable[Path]) -> list[tuple[Adapter, Path]]:
    return [(adapter, place) for place in places if (adapter := adapter_of(place))]


def app_at(path: Path) -> tuple[Adapter, Path] | None:
    """The app that `path` is, holds or is a part of, and its own folder."""
    package = path.parent if path.suffix.lower() == ".bat" else path
    top = path.parent if path.name == "Packages" else path
    managed = (glob.glob(os.path.join(glob.escape(str(top)), each)) for each in _INSIDE_A_MANAGER)
    near = [path, *(package / name for name in _INSIDE_A_PACKAGE), *path.parents[:2]]
    found = (
        _apps_among(sorted(Path(each) for matches in managed for each in matches)) or _apps_among(near)[:1]
    )
    if len(found) > 1:
        folders = listing([str(place) for _, place in found])
        raise UsageError(f"{path} holds several apps: {folders}. Give the folder of one of them.")
    return found[0] if found else None


def recognise(given: Path) -> tuple[Adapter, Path]:
    folder = existing(given)
    if found := app_at(folder):
        return found
    raise UsageError(
        f"No app that xcompat knows is in {folder}. Give the folder that holds ComfyUI's main.py, the "
        "launch.py of Stable Diffusion web UI, Forge or SD.Next, or InvokeAI's invokeai.yaml; or the folder "
        "of ComfyUI Desktop (with custom_nodes in it), Pinokio or Stability Matrix. "
        "Start any other app with: xcompat run -- COMMAND"
    )
