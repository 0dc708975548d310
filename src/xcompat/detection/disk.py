"""Facts read from the files of torch and of the GPU libraries, without loading any."""

import mmap
import os
import re
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES

from xcompat.detection import places
from xcompat.detection.model import Library, TorchBuild

_VERSION_FIELD = re.compile(r"""^(\w+)\s*(?::[^=\n]*)?=\s*['"]([^'"\n]*)['"]""", re.MULTILINE)
_TARGET = rb"(?:sm_\d+[af]?|compute_\d+[af]?|gfx[0-9a-f]+[\w:+-]*)"
_TARGET_LIST = re.compile(rb"\0(%s(?: %s)+) ?\0" % (_TARGET, _TARGET))
_GFX = re.compile(r"gfx\d+(?:-\d)?-generic|gfx[0-9a-f]{3,4}")
_DEVICE_REQUIREMENT = re.compile(r"""([\w.-]+).*;\s*extra\s*==\s*["']device-(gfx\w+)["']""")
_DISTRIBUTIONS = {"cublaslt": "cublas", "cudart": "cuda_runtime", "nvrtc": "cuda_nvrtc"}
_REPLACED_BY_ZLUDA = ("cudart", "cublas", "cublaslt", "cusparse", "cufft", "cudnn", "nvrtc")
_LARGEST_ZLUDA_WRAPPER = 1 << 24


def _compiled_architectures(torch: str) -> tuple[str, ...]:
    """The string behind torch.cuda.get_arch_list(). A build for one target is left unknown."""
    for name in ("libtorch_python.so", "torch_python.dll"):
        try:
            with (
                open(os.path.join(torch, "lib", name), "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                starts = [match.start() - 1 for word in (b"sm_", b"gfx") for match in re.finditer(word, data)]
                lists = [match[1] for start in starts if (match := _TARGET_LIST.match(data, max(start, 0)))]
        except (OSError, ValueError):
            continue
        return tuple(max(lists, key=len, default=b"").decode().split())
    return ()


def torch_build(torch: str) -> TorchBuild:
    fields = dict(
        _VERSION_FIELD.findall(places.read_text(os.path.join(torch, "version.py")).lstrip("\ufeff"))
    )
    cuda, hip = fields.get("cuda") or None, fields.get("hip") or None
    architectures = _compiled_architectures(torch) if cuda or hip else ()
    return TorchBuild(
        fields.get("__version__", "unknown"), cuda, hip, torch, architectures, "torch/version.py"
    )


def torch_damage(torch: str) -> str | None:
    """Why this torch cannot be imported, where its files show it."""
    if any(os.path.exists(os.path.join(torch, f"_C{suffix}")) for suffix in EXTENSION_SUFFIXES):
        return None
    other = next((file for file in places.listing_of(torch) if file.startswith("_C.")), None)
    return f"it was built for another Python ({other})" if other else f"{torch} lacks torch's compiled core"


def _version(name: str, path: str) -> str | None:
    """From the name of the pip package that holds the file, else from the file's own name."""
    site, in_pip_package, _ = path.rpartition(f"{os.sep}nvidia{os.sep}")
    if in_pip_package:
        library = name.partition("-")[0]
        pattern = re.compile(rf"nvidia_{_DISTRIBUTIONS.get(library, library)}(_cu\d+)?-([\d.]+)\.dist-info")
        versions = {match[2] for match in map(pattern.fullmatch, places.listing_of(site)) if match}
        if len(versions) == 1:
            return versions.pop()
    in_name = os.path.realpath(path).partition(".so.")[2]
    return in_name if "." in in_name else None


def library_files(torch: str | None, app_loaded: Iterable[str]) -> tuple[Library, ...]:
    """Each GPU library on disk once, however many links lead to it."""
    by_app = [(name, path, places.APP) for path in app_loaded if (name := places.library_name(path))]
    files: dict[str, Library] = {}
    for name, path, place in (*by_app, *places.library_files(torch)):
        known = files.get(real := places.canonical(path))
        if known is None or (known.source == place and str(known.path).endswith(".so")):
            files[real] = Library(name, _version(name, path), path, place)
    return tuple(files.values())


def links(files: Iterable[Library]) -> dict[str, str]:
    paths = [file.path for file in files if file.path]
    return {path: real for path in paths if (real := os.path.realpath(path)) != path}


def zluda_files(libraries: Iterable[Library]) -> tuple[str, ...]:
    def is_zludas(name: str, path: str) -> bool:
        if name == "cuda-driver":
            return not places.is_nvidias_driver(os.path.realpath(path)) and places.is_zluda(path)
        return name in _REPLACED_BY_ZLUDA and places.is_zluda(path, _LARGEST_ZLUDA_WRAPPER)

    named = {library.path: library.name for library in libraries if library.path}
    return tuple(path for path, name in named.items() if is_zludas(name, path))


def kernel_files(files: Iterable[Library]) -> dict[str, tuple[str, ...]]:
    """The architectures in the kernel folders of the first rocBLAS and hipBLASLt."""
    found: dict[str, tuple[str, ...]] = {}
    for library in files:
        if library.name in places.KERNEL_FOLDERS and library.name not in found and library.path:
            folder = places.kernel_folder(library.name, library.path)
            found[library.name] = tuple(sorted(set(_GFX.findall(" ".join(places.listing_of(folder))))))
    return {name: architectures for name, architectures in found.items() if architectures}


def missing_packages(torch: str) -> dict[str, tuple[str, ...]]:
    """What each `device-gfx...` extra of this torch requires and does not have."""
    from importlib.metadata import distributions

    missing: dict[str, tuple[str, ...]] = {}
    sites = places.site_folders(torch)
    for distribution in distributions(name="torch", path=sites[:1]):
        for match in filter(None, map(_DEVICE_REQUIREMENT.match, distribution.requires or ())):
            package, architecture = match.groups()
            if not list(distributions(name=package, path=sites)):
                missing[architecture] = (*missing.get(architecture, ()), package)
    return missing
