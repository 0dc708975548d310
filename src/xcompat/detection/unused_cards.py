"""Findings for a GPU build of torch that computes on the CPU, although the machine has a card. Pure."""

import re
from collections.abc import Iterator

from xcompat.detection import gpus
from xcompat.detection.model import Environment, Facts, Finding
from xcompat.fixes import fix, unset_command
from xcompat.text import listing, printable, shorten

_CHOOSERS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_CARD_WANTED = ("", "-1")
_NO_DEVICE = 100
"""Of cuInit and hipInit."""


def _choices(facts: Facts, is_hip: bool) -> dict[str, str]:
    names = _CHOOSERS if is_hip else _CHOOSERS[:1]
    return {name: facts.variables[name] for name in names if name in facts.variables}


def _is_a_target(override: str) -> bool:
    """ROCm starts no card under any other value, not even an empty one."""
    parts = re.fullmatch(r"\s*(\d{1,2})\.(\d{1,2})\.(\d{1,2})", override, re.ASCII)
    return bool(parts and gpus.amd(f"gfx{int(parts[1])}{int(parts[2]):x}{int(parts[3]):x}").products)


def _hiding_variables(facts: Facts, is_hip: bool) -> dict[str, str]:
    """The overrides that name no card, or else the choices that leave out the first."""
    overrides = {
        name: value
        for name, value in facts.variables.items()
        if is_hip and facts.os != "windows" and name.startswith("HSA_OVERRIDE") and not _is_a_target(value)
    }
    choices = _choices(facts, is_hip).items()
    return overrides or {name: value for name, value in choices if value.partition(",")[0] != "0"}


def unused_card(machine: Environment, facts: Facts) -> Iterator[Finding]:
    """For when no other finding says why."""
    build = machine.torch
    if machine.runtime != "cpu" or not build or not (build.cuda or build.hip):
        return
    if machine.view and not machine.view.asked_for_gpus:
        return
    is_hip = bool(build.hip)
    if any(value in _NO_CARD_WANTED for value in _choices(facts, is_hip).values()):
        return
    driver, words = (facts.hip, "HIP") if is_hip else (facts.cuda, "CUDA")
    runtimes = ("rocm",) if is_hip else ("cuda", "zluda")
    card = next((device for device in machine.devices if device.runtime in runtimes), None)
    has_card = card or (facts.amd_driver if is_hip else facts.nvidia_driver)
    if has_card and driver and driver.status == _NO_DEVICE and (hiding := _hiding_variables(facts, is_hip)):
        settings = listing([shorten(printable(f"{name}={value}"), 80) for name, value in hiding.items()])
        commands = listing([f"`{unset_command(name, facts.os)}`" for name in hiding])
        advice = fix("variable-hides-gpu", facts.os, unset=commands)
        yield Finding("variable-hides-gpu", f"{words} finds no card under {settings}.", advice)
    elif card:
        lister = words if driver and driver.gpus else "The system"
        problem = f"{lister} lists the {card.name}, but torch {build.version} cannot use it."
        yield Finding("gpu-not-used", problem, fix("gpu-not-used", facts.os))
