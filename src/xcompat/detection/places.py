"""Which files are GPU libraries, and the folders where torch and the loader look for them."""

import os
import sys
from collections.abc import Iterator

TORCH, PIP, PREFIX = "torch's lib folder", "pip package", "Python environment"
APP, SEARCH_PATH, SYSTEM, SDK = "loaded by the app", "library search path", "system", "SDK"
OWN = (TORCH, PIP)
"""The places of the libraries that came with torch."""
KERNEL_FOLDERS = {"rocblas": "ROCBLAS_TENSILE_LIBPATH", "hipblaslt": "HIPBLASLT_TENSILE_LIBPATH"}
"""The libraries that keep their kernels in a folder, and the variable that moves it."""

_CUDNN_PARTS = (
    "graph ops cnn adv heuristic engines_precompiled engines_runtime_compiled engines_tensor_ir "
    "ops_infer ops_train cnn_infer cnn_train adv_infer adv_train"
)
_PLAIN = (
    "cudart cudnn cublas cublaslt cufft cusparse nvrtc nvrtc-builtins "
    "miopen rocblas hipblas hipblaslt rocsolver rocsparse hipfft rocfft hiprtc"
)
_NAMES = {
    "cuda": "cuda-driver",
    "nvcuda": "cuda-driver",
    "amdhip": "hip",
    "hsa-runtime": "hsa",
    "aotriton_v2": "aotriton",
    **{name: name for name in _PLAIN.split()},
    **{f"cudnn_{part}": f"cudnn-{part}" for part in _CUDNN_PARTS.split()},
}
_SYSTEM_FOLDERS = (
    "/usr/lib/wsl/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
)
# System folders hold thousands of files, so only these are looked for there.
_SYSTEM_FILES = (
    "nvcuda.dll amdhip64_7.dll amdhip64_6.dll amdhip64.dll"
    if sys.platform == "win32"
    else "libcuda.so.1 libamdhip64.so.7 libamdhip64.so.6 libamdhip64.so.5 libhsa-runtime64.so.1 "
    "libMIOpen.so.1 librocblas.so.5 librocblas.so.4 librocblas.so.0 libcudnn.so.9 libcudnn.so.8"
).split()


def library_name(path: str) -> str | None:
    """'cudnn' for libcudnn.so.9 or cudnn64_9.dll, and None for a file that is no GPU library."""
    file = path.replace("\\", "/").rpartition("/")[2].lower()
    stem, _, ending = file.partition(".")
    if ending != "dll":
        if not stem.startswith("lib") or ending.rstrip("0123456789.") != "so":
            return None
        if stem[-9:-8] == "-" and not stem[-8:].strip("0123456789abcdef"):
            stem = stem[:-9]  # Older wheels put a hash into the name.
    return _NAMES.get(stem.removeprefix("lib").partition("64")[0])


def listing_of(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


def kernel_folder(name: str, path: str) -> str:
    """Where the rocBLAS or hipBLASLt at `path` reads its kernels. Debian puts the version into that path."""
    if chosen := os.environ.get(KERNEL_FOLDERS[name]):
        return chosen
    beside = os.path.join(os.path.dirname(path), name)
    if not os.path.isdir(os.path.join(beside, "library")):
        folder, file = os.path.split(os.path.realpath(path))
        beside, major = os.path.join(folder, name), file.partition(".so.")[2].partition(".")[0]
        versions = [each for each in listing_of(beside) if each.partition(".")[0] == major]
        beside = os.path.join(beside, *versions[-1:])
    return os.path.join(beside, "library")


def read_text(path: str, limit: int = 1 << 16) -> str:
    """The start of a file, or '' if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return (file.read(limit) or b"").decode("utf-8", "replace")
    except (OSError, ValueError):
        return ""


def canonical(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))


def package_folder(name: str) -> str | None:
    """Where `import name` would find its package. Nothing is imported."""
    origin = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if not origin:
        from importlib.machinery import PathFinder

        origin = getattr(PathFinder.find_spec(name), "origin", None)
    return os.path.dirname(os.path.abspath(origin)) if origin else None


def site_folders(torch: str | None) -> list[str]:
    sites = [entry for entry in map(str, sys.path) if entry.endswith("-packages")]
    return list(dict.fromkeys([os.path.dirname(torch), *sites] if torch else sites))


def search_path() -> list[str]:
    """The folders that the user has added to the loader's search."""
    entries = os.environ.get("PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH", "").split(os.pathsep)
    return [os.path.abspath(entry.strip('"')) for entry in entries if entry.strip('"')]


def system_folders() -> list[str]:
    if sys.platform == "win32":
        return [os.path.join(os.environ.get("SYSTEMROOT", "C:\\Windows"), "System32")]
    return list(_SYSTEM_FOLDERS)


def _folders(torch: str | None) -> Iterator[tuple[str, str]]:
    windows = sys.platform == "win32"
    binaries = "bin" if windows else "lib"
    if torch:
        yield os.path.join(torch, "lib"), TORCH
    for site in site_folders(torch):
        for part in listing_of(os.path.join(site, "nvidia")):
            yield os.path.join(site, "nvidia", part, binaries), PIP
        for package in listing_of(site):
            if package.startswith("_rocm_sdk_"):
                yield os.path.join(site, package, binaries), PIP
    if os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        yield os.path.join(sys.prefix, "Library\\bin" if windows else "lib"), PREFIX
    if windows:
        yield os.path.dirname(sys.executable), PREFIX
    system = [(folder, SYSTEM) for folder in system_folders()]
    known = {os.path.normcase(folder) for folder in system_folders()} if windows else set()
    added = [(folder, SEARCH_PATH) for folder in search_path() if os.path.normcase(folder) not in known]
    yield from system + added if windows else added + system
    roots = [os.environ.get(name) for name in ("HIP_PATH", "ROCM_PATH", "CUDA_PATH", "CUDA_HOME")]
    for root in filter(None, roots if windows else [*roots, "/opt/rocm", "/usr/local/cuda"]):
        for below in ("bin", "bin\\x64") if windows else ("lib", "lib64"):
            yield os.path.join(root, below), SDK
    app = os.path.dirname(sys.prefix)  # The apps keep ZLUDA beside their venv.
    for folder in (os.environ.get("ZLUDA") or os.path.join(app, ".zluda"), os.path.join(app, "zluda")):
        yield os.path.abspath(folder), SDK


def library_files(torch: str | None) -> Iterator[tuple[str, str, str]]:
    """(name, path, place) of each GPU library on disk, torch's own first."""
    seen = set()
    for folder, place in _folders(torch):
        if os.path.normcase(folder) not in seen:
            seen.add(os.path.normcase(folder))
            for file in _SYSTEM_FILES if place == SYSTEM else listing_of(folder):
                if (name := library_name(file)) and os.path.isfile(path := os.path.join(folder, file)):
                    yield name, path, place


def is_zluda(path: str, largest: int = 1 << 28) -> bool:
    """ZLUDA takes NVIDIA's file names, but its own name is in every file that it builds."""
    import mmap

    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > largest:
                return False
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return data.find(b"zluda") >= 0 or data.find(b"ZLUDA") >= 0
    except (OSError, ValueError):
        return False


def is_nvidias_driver(path: str) -> bool:
    """Told from the path alone, since reading the driver's file is slow."""
    path = path.lower()
    version = path.rpartition(".so.")[2].partition(".")[0]
    return (
        "\\system32\\" in path or path.startswith("/usr/lib/wsl/") or (version.isdigit() and len(version) > 2)
    )
