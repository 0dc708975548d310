"""Which devices apps compute on."""

from collections.abc import Sequence

from xcompat.detection import gpus
from xcompat.detection.model import Device


def in_use(devices: Sequence[Device], described: Sequence[Device] = ()) -> tuple[Device, ...]:
    """All but integrated graphics behind another card. ZLUDA hides that fact, which `described` may hold."""
    integrated = {(each.name, each.memory_bytes) for each in described if each.integrated}

    def is_integrated(device: Device) -> bool:
        known = (device.name, device.memory_bytes) in integrated
        return known or bool(device.integrated) or gpus.amd(device.architecture).integrated

    return tuple(device for index, device in enumerate(devices) if index == 0 or not is_integrated(device))
