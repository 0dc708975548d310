"""What detection knows about a machine. None means unknown."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Runtime = Literal["cuda", "rocm", "zluda", "cpu"]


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


@dataclass(frozen=True)
class Environment:
    runtime: Runtime
    """What torch computes on here."""
    os: Literal["linux", "windows", "wsl", "macos"]
    python: str
    torch: TorchBuild | None = None
    driver: str | None = None
    devices: tuple[Device, ...] = ()
    libraries: tuple[Library, ...] = ()
    findings: tuple[Finding, ...] = ()

    def library(self, name: str) -> Library | None:
        return next((library for library in self.libraries if library.name == name), None)


@dataclass(frozen=True)
class TorchView:
    """What torch itself said inside the probe's worker."""

    build: TorchBuild
    devices: tuple[Device, ...] = ()
    libraries: tuple[Library, ...] = ()
