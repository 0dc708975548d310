"""What is known about each GPU architecture and wheel, from gpus.json. Pure."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from xcompat.records import from_json


@dataclass(frozen=True)
class AmdArchitecture:
    id: str
    products: str = ""
    evidence: str = ""
    integrated: bool = False
    override: str | None = None
    """A relative with the same instruction set, whose kernels it can run."""
    aotriton_opt_in: bool = False
    """Some AOTriton release calls it experimental."""
    hipblaslt: bool = False
    """torch may send its linear layers to hipBLASLt."""
    pytorch_org: bool = False
    therock: bool = False
    """With `pytorch_org`: whose current wheels cover it."""


@dataclass(frozen=True)
class CudaWheel:
    id: str
    cuda: int
    driver: str
    architectures: tuple[str, ...]
    evidence: str


@dataclass(frozen=True)
class Table:
    amd: tuple[AmdArchitecture, ...]
    cuda_wheels: tuple[CudaWheel, ...]
    """Newest first."""


@functools.cache
def table() -> Table:
    return from_json(Table, json.loads(Path(__file__).with_name("gpus.json").read_bytes()))


def _bare(architecture: str | None) -> str:
    """Without feature flags, as in gfx942:sramecc+:xnack-."""
    return (architecture or "").partition(":")[0]


def amd(architecture: str | None) -> AmdArchitecture:
    name = _bare(architecture)
    return next((entry for entry in table().amd if entry.id == name), AmdArchitecture(name))


def _runs_on(target: str, architecture: str) -> bool:
    built = re.fullmatch(r"(sm|compute)_(\d+)([af]?)", target)
    card = re.fullmatch(r"sm_(\d+)", architecture)
    if built and card:
        needed, has = int(built[2]), int(card[1])
        if built[3] == "a":
            return needed == has
        return needed <= has and (needed // 10 == has // 10 or (built[1] == "compute" and not built[3]))
    if target == "gfx9-generic":
        return architecture in ("gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c")
    if target == "gfx9-4-generic":
        return architecture in ("gfx942", "gfx950")
    if target == "gfx12-generic":
        return architecture.startswith("gfx120")
    if target.endswith("-generic"):
        return architecture.startswith(target.removesuffix("-generic").replace("-", ""))
    return target == architecture


def has_kernels(architecture: str | None, targets: Iterable[str]) -> bool:
    """Whether code built for `targets` runs on the card. An sm_86 binary also runs on sm_89."""
    return any(_runs_on(_bare(target), _bare(architecture)) for target in targets)


def gfx_override(architecture: str | None, wheel_architectures: Iterable[str]) -> str | None:
    """The HSA_OVERRIDE_GFX_VERSION for a card that the wheel lacks kernels for, if one is known to work."""
    targets, relative = tuple(wheel_architectures), amd(architecture).override
    if relative is None or has_kernels(architecture, targets) or not has_kernels(relative, targets):
        return None
    return f"{relative[3:-2]}.{int(relative[-2], 16)}.{int(relative[-1], 16)}"


def needs_aotriton_opt_in(architecture: str | None) -> bool:
    return amd(architecture).aotriton_opt_in


def cuda_wheel(architecture: str | None, driver_cuda: int | None) -> CudaWheel | None:
    """The newest wheel for the card that this driver can run, else the one that needs the least update."""
    fitting = [wheel for wheel in table().cuda_wheels if has_kernels(architecture, wheel.architectures)]
    runnable = [wheel for wheel in fitting if driver_cuda is None or wheel.cuda <= driver_cuda]
    return next(iter(runnable or reversed(fitting)), None)
