"""Findings about the library files that torch would load. Pure."""

from collections.abc import Iterator
from pathlib import PurePath

from xcompat.detection import places, readings
from xcompat.detection.model import Environment, Facts, Finding, Library
from xcompat.detection.readings import path_of
from xcompat.detection.wheels import reinstall_command, torch_for_zluda
from xcompat.fixes import fix
from xcompat.text import listing

_ZLUDA_COPIES = ("cublas", "cusparse")


def foreign_cudnn(machine: Environment, facts: Facts) -> Iterator[Finding]:
    parts = [file for file in facts.files if file.name.startswith("cudnn")]
    own = next((file for file in parts if file.source in places.OWN), None)
    if own is None or machine.runtime != "cuda":
        return

    def folder(library: Library) -> PurePath:
        return path_of(facts, facts.links.get(library.path or "", library.path)).parent

    def is_own_release(file: Library) -> bool:
        return file.source in places.OWN or f"{own.version}.".startswith(f"{file.version or '?'}.")

    harmless = {folder(file) for file in parts if is_own_release(file)}
    loaded = (*(machine.view.libraries if machine.view else ()), *facts.loaded)
    suspects = [library for library in loaded if library.name.startswith("cudnn") and library.path]
    # On Linux cuDNN looks for its parts on the search path first. A folder was seen to lose if it
    # holds a part that was loaded from elsewhere. On Windows torch loads its own by full path.
    seen = {library.name for library in suspects} - {"cudnn"}
    lost = {folder(file) for file in parts if file.name in seen}
    if facts.os != "windows":
        suspects += [file for file in parts if file.source == places.SEARCH_PATH and folder(file) not in lost]
    for other in suspects:
        if folder(other) not in harmless and readings.file_major(facts, other) == readings.file_major(
            facts, own
        ):
            problem = f"{other.path} belongs to another cuDNN, and can be loaded in place of torch's own."
            advice = fix("foreign-cudnn", facts.os, folder=path_of(facts, other.path).parent)
            yield Finding("foreign-cudnn", problem, advice)
            return


def missing_nvrtc(machine: Environment, facts: Facts) -> Iterator[Finding]:
    if machine.runtime != "cuda" or not any(
        file.name == "cudnn" and file.source in places.OWN for file in facts.files
    ):
        return  # A torch that brings no libraries finds them in ways that its files do not show.
    usable = [file for file in readings.nvrtc_libraries(facts) if file.source != places.SDK]
    found = {file.name for file in usable if file.path not in facts.unloadable}
    found |= {library.name for library in (machine.view.libraries if machine.view else ())}
    if missing := [name for name in ("nvrtc", "nvrtc-builtins") if name not in found]:
        problem = f"torch cannot load {listing(missing)}, which cuDNN needs to build attention kernels."
        advice = fix("nvrtc-missing", facts.os, command=reinstall_command(machine))
        yield Finding("nvrtc-missing", problem, advice)


def zluda_files(machine: Environment, facts: Facts) -> Iterator[Finding]:
    for file in facts.files:
        if file.name == "cudart" and file.source == places.TORCH and file.path in facts.zluda_files:
            name = path_of(facts, file.path).name
            problem = f"torch's {name} was replaced by ZLUDA's incomplete one, which aborts in torchvision."
            advice = fix("zluda-cudart", facts.os, file=name, command=reinstall_command(machine, "--no-deps"))
            yield Finding("zluda-cudart", problem, advice)
    # vosen's launcher redirects these libraries itself, and only Windows' apps copy them.
    if machine.runtime != "zluda" or facts.os != "windows" or readings.zluda_fork(facts) == "vosen":
        return
    first = [next((file for file in facts.files if file.name == name), None) for name in _ZLUDA_COPIES]
    if nvidias := [file for file in first if file and file.path not in facts.zluda_files]:
        paths = [path_of(facts, file.path) for file in nvidias]
        problem = f"ZLUDA is running, but torch would load NVIDIA's {listing([path.name for path in paths])}."
        advice = fix("zluda-dlls-missing", facts.os, folder=paths[0].parent)
        if readings.cuda_major(machine.torch) != 11:  # This fork's DLLs stand in for CUDA 11's only.
            advice = f"{torch_for_zluda(facts)} {advice}"
        yield Finding("zluda-dlls-missing", problem, advice)
