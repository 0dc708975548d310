"""Which torch to install, in words. Pure."""

import re

from xcompat.detection import gpus, readings
from xcompat.detection.model import Device, Environment, Facts, TorchBuild
from xcompat.fixes import fix

_THEROCK = "https://github.com/ROCm/TheRock/blob/main/RELEASES.md"
_THEROCK_NIGHTLIES = "https://rocm.nightlies.amd.com/whl-multi-arch/"
_WHEELS = "https://download.pytorch.org/whl/"
_ZLUDA_WHEEL = "cu118"


def _cuda_build(tag: str) -> str:
    command = "python -m pip install --force-reinstall torch torchvision"
    return f"the {tag} build (`{command} --index-url {_WHEELS}{tag}`)"


def reinstall_command(machine: Environment, *options: str) -> str:
    """How to get the installed torch again. A command that could bring another build is never given."""
    version = machine.torch.version if machine.torch else ""
    release = re.fullmatch(r"[0-9.]+\+(cu[0-9]+)", version)
    if release is None:
        return f"install torch {version} again from where you got it, or run the app's installer"
    command = " ".join(["python -m pip install --force-reinstall", *options])
    return f"`{command} torch=={version} --index-url {_WHEELS}{release[1]}`"


def device_packages_command(build: TorchBuild, architecture: str) -> str:
    """How to add a card's kernels to one of AMD's builds. The version keeps pip from replacing that build."""
    command = f'python -m pip install "torch[device-{architecture}]=={build.version}"'
    if re.search(r"rocm[0-9.]+a[0-9]{8}$", build.version):
        return f"`{command} --index-url {_THEROCK_NIGHTLIES}`"
    return f"`{command}`, with the `--index-url` that you installed torch from"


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
        return f"AMD's build for {known.id} ({_THEROCK}), as `torch[device-{known.id}]`"
    return f"a build made for that card, if AMD lists one ({_THEROCK})"


def torch_for_zluda(facts: Facts) -> str:
    return fix("no-kernels-for-gpu", facts.os, architecture="this ZLUDA", wheel=_cuda_build(_ZLUDA_WHEEL))
