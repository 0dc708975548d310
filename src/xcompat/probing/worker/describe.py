"""What torch sees."""

from __future__ import annotations

import importlib.util
import platform
from pathlib import Path

import torch

from xcompat.detection.loaded import loaded_libraries
from xcompat.detection.model import Device, Runtime, TorchBuild, TorchView
from xcompat.ops import OPS
from xcompat.probing.tasks import Describe, Description

_SOURCE = "torch, in the probe's worker"


def _gpu(index: int) -> Device:
    card = torch.cuda.get_device_properties(index)
    runtime: Runtime = "zluda" if card.name.endswith("[ZLUDA]") else "cuda" if torch.version.cuda else "rocm"
    architecture = f"sm_{card.major}{card.minor}"
    if runtime == "rocm":
        architecture = getattr(card, "gcnArchName", "").partition(":")[0]
    integrated = bool(card.is_integrated)
    return Device(
        card.name, runtime, f"cuda:{index}", architecture or None, card.total_memory, integrated, _SOURCE
    )


def _gpus() -> tuple[Device, ...]:
    if not torch.cuda.is_available():
        return ()
    torch.cuda.init()  # Until then torch counts with amdsmi or NVML, which may list cards that it cannot use.
    return tuple(map(_gpu, range(torch.cuda.device_count())))


def run(task: Describe) -> Description:
    gpus = _gpus() if task.with_gpus else ()
    devices = gpus or (
        Device(platform.processor() or "CPU", "cpu", "cpu", platform.machine(), source=_SOURCE),
    )
    folder, architectures = (
        str(Path(torch.__file__).parent),
        tuple(torch.cuda.get_arch_list()) if gpus else (),
    )
    build = TorchBuild(
        str(torch.__version__), torch.version.cuda, torch.version.hip, folder, architectures, _SOURCE
    )
    view = TorchView(build, devices, loaded_libraries(), task.with_gpus)
    packages = {op.package for op in OPS.values() if op.package}
    return Description(view=view, packages=tuple(filter(importlib.util.find_spec, packages)))
