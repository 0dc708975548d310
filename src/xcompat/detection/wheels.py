"""Which torch to install, in words. Pure."""

from __future__ import annotations

import re

from xcompat.detection import gpus, readings
from xcompat.detection.model import Device, Environment, Facts
from xcompat.fixes import fix

_THEROCK = "https://github.com/ROCm/TheRock/blob/main/RELEASES.md"
_WHEELS = "https://download.pytorch.org/whl/"
_ZLUDA_WHEEL = "cu118"


def _cuda_build(tag: str) -> str:
    command = "python -m pip install --force-reinstall torch torchvision"
    return f"the {tag} build (`{command} --index-url {_WHEELS}{tag}`)"


def same_torch(machine: Environment) -> str | None:
    """pip's arguments for the torch that is installed, if it is a release."""
    release = re.fullmatch(r"([0-9.]+)\+(cu[0-9]+)", machine.torch.version if machine.torch else "")
    return f"torch=={release[1]} --index-url {_WHEELS}{release[2]}" if release else None


def wheel_for(card: Device, facts: Facts) -> str | None:
    if card.runtime == "cuda":
        wheel = gpus.cuda_wheel(card.architecture, readings.driver_cuda_major(facts))
        return _cuda_build(wheel.id) if wheel else None
    if card.runtime == "zluda":
        return _cuda_build(_ZLUDA_WHEEL)
    known = gpus.amd(card.architecture)
    if known.pytorch_org and facts.os == "linux":
        return "the newest ROCm build (https://pytorch.org/get-started/locally/)"
    if known.therock:
        return f"AMD's build for {known.id} ({_THEROCK})"
    return f"a build made for that card, if AMD lists one ({_THEROCK})"


def torch_for_zluda(facts: Facts) -> str:
    return fix("no-kernels-for-gpu", facts.os, architecture="this ZLUDA", wheel=_cuda_build(_ZLUDA_WHEEL))
