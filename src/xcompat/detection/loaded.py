"""The GPU libraries that are mapped into this process."""

from __future__ import annotations

import functools
import os
import sys

from xcompat.detection import places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from xcompat.detection.model import Library

_BENEATH_ZLUDA = ("rocblas", "rocsolver", "rocsparse", "hipfft", "hipblaslt", "miopen")
_is_zluda = functools.cache(places.is_zluda)


def _mapped_files() -> list[str]:
    """On Windows in load order; on Linux with links resolved."""
    if sys.platform == "win32":
        from xcompat.detection.windows import module_paths

        return module_paths()
    try:
        with open("/proc/self/maps", "rb") as maps:
            lines = [line for line in maps.read().split(b"\n") if b".so" in line and b" r-xp " in line]
    except OSError:
        return []
    paths = (line.split(None, 5)[-1].removesuffix(b" (deleted)") for line in lines)
    return list(map(os.fsdecode, dict.fromkeys(paths)))


def _load_order() -> list[str]:
    """The libraries under the names that they were loaded by, oldest first."""
    if sys.platform == "win32":
        return _mapped_files()
    if sys.platform != "linux":
        return []
    import ctypes

    # The program's handle heads the loader's list of (address, name, section, next). Asking through
    # dl_iterate_phdr instead would hold the loader's lock, and deadlock with an import in another thread.
    paths, link = [], ctypes.CDLL(None)._handle
    while link:
        _, name, _, link = (ctypes.c_size_t * 4).from_address(link)
        paths.append(os.fsdecode(ctypes.string_at(name)) if name else "")
    return [os.path.abspath(path) for path in paths if os.sep in path]


def loaded_libraries() -> tuple[Library, ...]:
    """The GPU libraries in this process now. Nothing is loaded to find out."""
    from xcompat.detection.model import Library

    # Only the load order has the names of ZLUDA's links, such as libcublas.so.11.
    named = [(places.library_name(path), path) for path in (*_mapped_files(), *_load_order())]
    found = {places.canonical(path): (name, path) for name, path in reversed(named) if name}
    source = "module list" if sys.platform == "win32" else "/proc/self/maps"
    return tuple(Library(name, path=path, source=source) for name, path in reversed(found.values()))


def _found_unaided(folder: str, mapped: list[str]) -> bool:
    """Whether a child would get the libraries in `folder` without repeating the app's loads."""
    torch = places.package_folder("torch")
    if torch and places.canonical(os.path.join(torch, "lib")) == folder:
        return True
    if sys.platform == "win32":
        beside = [os.path.basename(path).lower() for path in mapped if _folder(path) == folder]
        if "zluda_redirect.dll" in beside:
            return True
        if any(places.library_name(file) == "cublas" for file in beside):
            return False  # Left alone, torch takes the cuBLAS in its own folder.
        usual = [os.path.dirname(sys.executable)]
    else:
        injected = ":".join(os.environ.get(name, "") for name in ("LD_PRELOAD", "LD_AUDIT"))
        usual = [os.path.dirname(path) for path in injected.split(":") if path]
    return folder in map(places.canonical, [*usual, *places.search_path(), *places.system_folders()])


def _folder(path: str) -> str:
    return places.canonical(os.path.dirname(path))


def _torch_brings_hsa() -> bool:
    torch = places.package_folder("torch")
    return torch is not None and os.path.exists(os.path.join(torch, "lib", "libhsa-runtime64.so"))


def app_loaded_libraries() -> tuple[str, ...]:
    """The libraries that the app loaded by full path, in order, which a child must load too.

    SD.Next loads ZLUDA and the HIP SDK this way, and on WSL the system's HSA runtime.
    """
    mapped = _mapped_files()
    for path in mapped:
        name = places.library_name(path)
        zluda = name == "cuda-driver" and not places.is_nvidias_driver(path) and _is_zluda(path)
        if zluda and not _found_unaided(folder := _folder(path), mapped):
            return tuple(
                each
                for each in _load_order()
                if _folder(each) == folder or places.library_name(each) in _BENEATH_ZLUDA
            )
        if name == "hsa" and _torch_brings_hsa() and not _found_unaided(_folder(path), mapped):
            return (path,)
    return ()
