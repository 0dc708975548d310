"""What the operating system says about itself and its GPUs. `root` stands for '/' on Linux."""

from __future__ import annotations

import os
import sys

from xcompat.detection.places import listing_of, read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from xcompat.detection.model import System

KFD_NODES = "sys/class/kfd/kfd/topology/nodes"


def system_name(root: str = "/") -> System:
    if sys.platform == "win32":
        return "windows"
    if sys.platform == "darwin":
        return "macos"
    return "wsl" if "microsoft" in read_text(f"{root}proc/sys/kernel/osrelease").lower() else "linux"


def processor() -> tuple[str, str]:
    """The CPU's model and architecture."""
    if sys.platform == "win32":
        from xcompat.detection.windows import processor_name

        return processor_name() or "CPU", "aarch64" if "ARM64" in sys.version else "x86_64"
    for line in read_text("/proc/cpuinfo", 1024).splitlines():
        if line.startswith(("model name", "CPU part")):
            return line.partition(":")[2].strip(), os.uname().machine
    return "CPU", os.uname().machine


def driver_versions(root: str = "/") -> tuple[str | None, str | None]:
    """Of NVIDIA's and of AMD's kernel driver."""
    if sys.platform == "win32":
        from xcompat.detection.windows import display_adapters

        versions = {pci.partition("VEN_")[2][:4]: version for _, pci, version in display_adapters()}
        digits = versions.get("10DE", "").replace(".", "")[-5:]  # 32.0.15.6094 is NVIDIA's 560.94.
        return f"{digits[:3]}.{digits[3:]}" if digits else None, versions.get("1002")
    words = read_text(f"{root}proc/driver/nvidia/version").partition("\n")[0].split()
    nvidia = next((word for word in words if "." in word and word.replace(".", "").isdigit()), None)
    return nvidia, read_text(f"{root}sys/module/amdgpu/version").strip() or None


def _properties(path: str) -> dict[str, int]:
    pairs = (line.partition(" ")[::2] for line in read_text(path).splitlines())
    return {name: int(value) for name, value in pairs if value.isdecimal()}


def kfd_gpus(root: str = "/") -> dict[str, dict[str, int]]:
    """The properties of each readable GPU node, by its folder. A container's other GPUs are unreadable."""
    numbers = sorted(int(node) for node in listing_of(root + KFD_NODES) if node.isdecimal())
    nodes = {f"{KFD_NODES}/{n}": _properties(f"{root}{KFD_NODES}/{n}/properties") for n in numbers}
    return {folder: node for folder, node in nodes.items() if node.get("simd_count")}


def kfd_memory(folder: str) -> int | None:
    return _properties(f"{folder}/mem_banks/0/properties").get("size_in_bytes")


def denied_devices(nodes: dict[str, dict[str, int]], root: str = "/") -> tuple[str, ...]:
    """The device files that keep this user from all of the AMD GPUs in `nodes`."""

    def closed(device: str) -> bool:
        return not os.access(root + device[1:], os.R_OK | os.W_OK)

    renderers = [
        f"/dev/dri/renderD{minor}" for node in nodes.values() if (minor := node.get("drm_render_minor"))
    ]
    kfd = ["/dev/kfd"] if (nodes or os.path.exists(f"{root}dev/kfd")) and closed("/dev/kfd") else []
    return (*kfd, *(renderers if all(map(closed, renderers)) else ()))


def adapters(root: str = "/") -> list[str]:
    """A line for each graphics card, read without waking it."""
    if sys.platform == "win32":
        from xcompat.detection.windows import display_adapters

        return [" ".join(adapter) for adapter in display_adapters()]
    return [
        f"{driver} {address} {read_text(f'{root}sys/bus/pci/devices/{address}/device').strip()}"
        for driver, folder in (
            ("nvidia", "proc/driver/nvidia/gpus"),
            ("amdgpu", "sys/bus/pci/drivers/amdgpu"),
        )
        for address in listing_of(root + folder)
        if ":" in address
    ]
