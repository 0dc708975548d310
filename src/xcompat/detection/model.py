"""What detection knows about a machine. None means unknown."""

from dataclasses import dataclass, field
from typing import Literal

Runtime = Literal["cuda", "rocm", "zluda", "cpu"]
RUNTIME_WORDS = {"cuda": "CUDA", "rocm": "ROCm", "zluda": "ZLUDA", "cpu": "the CPU"}
System = Literal["linux", "windows", "wsl", "macos"]


@dataclass(frozen=True)
class Device:
    name: str
    runtime: Runtime
    id: str | None = None
    """torch's name for it ('cuda:0', 'cpu'), or None if this torch cannot use it."""
    architecture: str | None = None
    """'sm_90', 'gfx1100' or 'x86_64'."""
    memory_bytes: int | None = None
    integrated: bool | None = None
    source: str = ""


@dataclass(frozen=True)
class Library:
    name: str
    """In lower case: 'cuda-driver', 'cudnn', 'cublas', 'nvrtc', 'hip', 'miopen', 'rocblas', ..."""
    version: str | None = None
    path: str | None = None
    source: str = ""


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None = None
    hip: str | None = None
    path: str | None = None
    architectures: tuple[str, ...] = ()
    source: str = ""


@dataclass(frozen=True)
class Finding:
    """Something wrong with the installation that no route can mend."""

    id: str
    problem: str
    fix: str
    variables: dict[str, str] = field(default_factory=dict, hash=False)
    """Environment variables that may repair it."""


@dataclass(frozen=True)
class TorchView:
    """What torch itself said inside the probe's worker."""

    build: TorchBuild
    devices: tuple[Device, ...] = ()
    libraries: tuple[Library, ...] = ()
    asked_for_gpus: bool = True


@dataclass(frozen=True)
class Gpu:
    """A card as one source lists it."""

    name: str = ""
    architecture: str | None = None
    memory_bytes: int | None = None
    integrated: bool | None = None
    pci: str | None = None
    source: str = ""


@dataclass(frozen=True)
class Driver:
    """What the CUDA driver or the HIP runtime answered."""

    path: str | None = None
    version: int | None = None
    status: int | None = None
    """Of cuInit or hipInit; 0 is success."""
    gpus: tuple[Gpu, ...] = ()
    exports: tuple[str, ...] = ()
    """Those of ZLUDA's extra functions that it has."""
    failure: str | None = None
    """How it crashed or hung."""


@dataclass(frozen=True)
class Facts:
    """All that was collected, before any judgement."""

    os: System
    python: str
    cpu: Gpu = Gpu("CPU")
    torch: TorchBuild | None = None
    torch_error: str | None = None
    """Why torch cannot be imported."""
    variables: dict[str, str] = field(default_factory=dict, hash=False)
    cuda: Driver | None = None
    hip: Driver | None = None
    nvidia_driver: str | None = None
    amd_driver: str | None = None
    listed_gpus: tuple[Gpu, ...] = ()
    """From KFD sysfs, which ignores visibility and override variables."""
    denied: tuple[str, ...] = ()
    """AMD device files that this user cannot open."""
    files: tuple[Library, ...] = ()
    """GPU libraries on disk, in the order that torch would find them. `source` is their place."""
    links: dict[str, str] = field(default_factory=dict, hash=False)
    """The real path of each of `files` that is reached through a link."""
    loaded: tuple[Library, ...] = ()
    unloadable: dict[str, str] = field(default_factory=dict, hash=False)
    """The loader's error for each file that would not load."""
    zluda_files: tuple[str, ...] = ()
    kernel_files: dict[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    """The architectures that 'rocblas' and 'hipblaslt' have files for."""
    missing_packages: dict[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    """By architecture, the packages with torch's kernels that are not installed. AMD's builds are split so."""


@dataclass(frozen=True)
class Environment:
    runtime: Runtime
    """What torch computes on here."""
    os: System
    python: str
    torch: TorchBuild | None = None
    driver: str | None = None
    devices: tuple[Device, ...] = ()
    libraries: tuple[Library, ...] = ()
    findings: tuple[Finding, ...] = ()
    facts: Facts | None = None
    view: TorchView | None = None
    """With `facts`, what this was classified from, so that a saved report can be classified again."""

    def library(self, name: str) -> Library | None:
        return next((library for library in self.libraries if library.name == name), None)
