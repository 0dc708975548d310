"""Small conclusions from the facts that devices, findings and repairs share. Pure."""

import re
from pathlib import PurePath, PurePosixPath, PureWindowsPath

from xcompat.detection.model import Facts, Library, TorchBuild
from xcompat.detection.places import TORCH

ZLUDA_SUFFIX = "[ZLUDA]"


def path_of(facts: Facts, path: str | None) -> PurePath:
    """A path of the machine that the facts came from, which need not be this one."""
    return (PureWindowsPath if facts.os == "windows" else PurePosixPath)(path or "")


def torch_error(facts: Facts) -> str | None:
    """Why torch cannot be imported. On Windows the import loads every DLL in torch's lib folder."""
    own = {file.path for file in facts.files if file.source == TORCH and facts.os == "windows"}
    return facts.torch_error or next(
        (f"{path} does not load" for path in facts.unloadable if path in own), None
    )


def is_zluda_driver(facts: Facts) -> bool:
    if facts.cuda is None:
        return False
    named = any(gpu.name.endswith(ZLUDA_SUFFIX) for gpu in facts.cuda.gpus)
    return named or bool(facts.cuda.exports) or facts.cuda.path in facts.zluda_files


def zluda_fork(facts: Facts) -> str:
    """lshqqytiger's fork grew from vosen's v3 and keeps its extra export, which v4 dropped."""
    return "lshqqytiger" if facts.cuda and facts.cuda.exports else "vosen"


def cuda_major(build: TorchBuild | None) -> int | None:
    match = re.match(r"[0-9]{1,3}", build.cuda or "") if build else None
    return int(match[0]) if match else None


def driver_cuda_major(facts: Facts) -> int | None:
    return facts.cuda.version // 1000 if facts.cuda and facts.cuda.version else None


def driver_is_too_old(facts: Facts, build: TorchBuild | None) -> bool:
    """A driver runs every CUDA of its own major version, and all older ones."""
    has, needs = driver_cuda_major(facts), cuda_major(build)
    return has is not None and needs is not None and has < needs


def file_major(facts: Facts, library: Library) -> str | None:
    """'9' for libcudnn.so.9 and cudnn64_9.dll; '12' for nvrtc64_120_0.dll."""
    match = re.search(r"(?:\.so\.|64_)(\d\d?)", path_of(facts, library.path).name)
    return match[1] if match else (library.version or "").partition(".")[0] or None


def nvrtc_libraries(facts: Facts) -> list[Library]:
    """The NVRTC and builtins files on disk that suit torch's CUDA."""
    major = str(cuda_major(facts.torch))
    return [
        each for each in facts.files if each.name.startswith("nvrtc") and file_major(facts, each) == major
    ]


def nvrtc_files(facts: Facts) -> tuple[str, ...]:
    """What to preload so that cuDNN finds NVRTC: the builtins, then NVRTC, from one folder."""
    folders: dict[PurePath, dict[str, str]] = {}
    for library in nvrtc_libraries(facts):
        folders.setdefault(path_of(facts, library.path).parent, {}).setdefault(
            library.name, str(library.path)
        )
    both = next((files for files in folders.values() if len(files) == 2), None)
    return (both["nvrtc-builtins"], both["nvrtc"]) if both else ()
