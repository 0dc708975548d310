"""A cheap description of all that changes a probe's answer, environment variables aside."""

import os
import sys
from collections.abc import Callable

from xcompat.detection import places, system
from xcompat.detection.loaded import app_loaded_libraries

_PACKAGES = (
    "torch-",
    "torchvision-",
    "onnxruntime",
    "nvidia_",
    "rocm",
    "amd_torch",
    "triton",
    "pytorch_triton",
)
_TORCH_BINARIES = ("libtorch_", "torch_")
# These change with WSL's drivers, which live in Windows, and with the system's ROCm.
_SYSTEM_STATE = ("usr/lib/wsl/drivers", "usr/lib/wsl/lib/libd3d12.so", "opt/rocm/.info/version")


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "missing"
    return f"{status.st_size} bytes, modified {status.st_mtime_ns}"


def _watched_files(torch: str | None, loaded: tuple[str, ...] | None) -> list[str]:
    files = list(app_loaded_libraries() if loaded is None else loaded)
    for name, path, _ in places.library_files(torch):
        files.append(path)
        if name in places.KERNEL_FOLDERS:  # Users add files for their card to these folders.
            files.append(places.kernel_folder(name, path))
    if torch:
        lib = os.path.join(torch, "lib")
        files += [
            os.path.join(lib, file) for file in places.listing_of(lib) if file.startswith(_TORCH_BINARIES)
        ]
    if sys.platform == "win32":
        from xcompat.detection.windows import module_paths

        for path in module_paths():
            if path.lower().endswith("\\zluda_redirect.dll"):  # Started by zluda.exe.
                folder = os.path.dirname(path)
                files += [
                    os.path.join(folder, file)
                    for file in places.listing_of(folder)
                    if places.library_name(file)
                ]
    else:
        for name in ("LD_PRELOAD", "LD_AUDIT"):
            files += filter(None, os.environ.get(name, "").split(":"))
    return files


def _hardware(root: str) -> dict[str, str]:
    nvidia, amd = system.driver_versions(root)
    found = {
        "cpu": " ".join(system.processor()),
        "nvidia driver": nvidia or "",
        "amd driver": amd or "",
        "adapters": "; ".join(system.adapters(root)),
    }
    if sys.platform != "win32":
        nodes = system.kfd_gpus(root)
        found |= {
            "kernel": os.uname().release,
            "kfd": " ".join(f"{n.get('gfx_target_version')}:{n.get('device_id')}" for n in nodes.values()),
            "denied": " ".join(system.denied_devices(nodes, root)),
            **{f"/{path}": _stamp(root + path) for path in _SYSTEM_STATE if os.path.exists(root + path)},
        }
    return found


def stack_fingerprint(
    root: str = "/", spell: Callable[[str], str] = os.path.normcase, loaded: tuple[str, ...] | None = None
) -> dict[str, str]:
    """Reads files only, so it is the same before and after torch is imported or a GPU is started."""
    torch = places.package_folder("torch")
    packages = {
        entry.removesuffix(".dist-info")
        for site in places.site_folders(torch)
        for entry in places.listing_of(site)
        if entry.endswith(".dist-info") and entry.lower().startswith(_PACKAGES)
    }
    version = places.read_text(os.path.join(torch, "version.py")) if torch else ""
    found = {
        # One Python goes by several names: python, python3, pythonw.exe, Python.exe.
        "python": f"{sys.version.split()[0]} {spell(os.path.dirname(sys.executable))}",
        "torch": spell(torch) if torch else "",
        "torch build": "; ".join(
            line for line in version.splitlines() if "=" in line and "__all__" not in line
        ),
        "packages": " ".join(sorted(packages)),
        **_hardware(root),
        **{spell(path): _stamp(path) for path in _watched_files(torch, loaded)},
    }
    return {name: value for name, value in sorted(found.items()) if value}
