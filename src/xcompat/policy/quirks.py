"""Which known faults concern a stack."""

from packaging.version import InvalidVersion, Version

from xcompat.detection.model import Device
from xcompat.ops.family import Quirk


def release(version: str) -> tuple[int, ...]:
    """Major and minor. Vendors' builds, such as 2.9.0a0+rocmsdk20260116, count as their release."""
    try:
        return Version(version).release[:2]
    except InvalidVersion:  # A saved report can hold any text.
        return ()


def concerns(quirk: Quirk, device: Device) -> bool:
    return device.runtime in quirk.runtimes and (device.architecture or "").startswith(quirk.architectures)


def is_expected(quirk: Quirk, torch_version: str) -> bool:
    fixed = quirk.fixed_in is not None and release(torch_version) >= release(quirk.fixed_in)
    return release(quirk.since) <= release(torch_version) and not fixed


def deserves_a_look(quirk: Quirk, torch_version: str, device: Device) -> bool:
    """A witness that is harmless on NVIDIA's kernels may hang AMD's, which resets the display."""
    if device.runtime in ("rocm", "zluda") and "cuda" in quirk.runtimes:
        return False
    newer = release(torch_version) > release(quirk.last_seen)
    return newer and not quirk.unsafe and is_expected(quirk, torch_version)
