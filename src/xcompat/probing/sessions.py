"""A live worker, and the devices that it sees."""

import os
import sys
from collections.abc import Iterable, Sequence

from xcompat.detection.loaded import loaded_libraries
from xcompat.detection.model import Device, Library, TorchView
from xcompat.errors import UsageError, XcompatError
from xcompat.grouping import group_by
from xcompat.ops import OPS
from xcompat.probing.devices import in_use
from xcompat.probing.supervisor import StartFailed
from xcompat.probing.tasks import Describe, TorchWorker

_DECISIVE_LIBRARIES = ("cuda-driver", "cudnn", "cublas", "hip", "miopen")


class Session:
    def __init__(self, worker: TorchWorker, wanted: str | None) -> None:
        reply = worker.run(Describe(with_gpus=wanted != "cpu"), worker.start_timeout)
        if reply.view is None:
            raise StartFailed(reply)
        self.worker = worker
        self.view = reply.view
        self.ops = [op.name for op in OPS.values() if op.package in (None, *reply.packages)]
        self.devices = tuple(
            each
            for each in self.view.devices
            if (each.id or "").partition(":")[0] == wanted or wanted in (None, each.id)
        )
        if not self.devices:
            seen = ", ".join(f"{each.id} ({each.name})" for each in self.view.devices)
            raise UsageError(f"torch has no device {wanted}; it has {seen}. `xcompat detect` may say why.")

    def leave_out_unused(self, described: Sequence[Device]) -> None:
        self.devices = in_use(self.devices, described)

    def models(self) -> list[tuple[Device, list[Device]]]:
        """One device of each model, with its twins."""
        same = group_by(self.devices, lambda device: (device.name, device.architecture))
        return [(first, twins) for first, *twins in same.values()]


def _devices_here() -> list[str]:
    """Their names, if this process has started the GPU and so can say without side effects."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return []
    return [cuda.get_device_name(index) for index in range(cuda.device_count())]


def _files(libraries: Iterable[Library], name: str) -> set[str]:
    paths = (each.path for each in libraries if each.name == name and each.path)
    return {os.path.normcase(os.path.realpath(path)) for path in paths}


def reject_another_stack(view: TorchView) -> None:
    """Verdicts on another device or library than the app's own would be worse than none."""
    names, seen = _devices_here(), [device.name for device in view.devices if device.id != "cpu"]
    differences = []
    if names and seen and names != seen:
        differences.append(f"the app uses {', '.join(names)}, but the probe got {', '.join(seen)}")
    for name in _DECISIVE_LIBRARIES:
        ours, theirs = _files(loaded_libraries(), name), _files(view.libraries, name)
        if ours and theirs and not ours & theirs:
            differences.append(f"the app has loaded {min(ours)}, but the probe got {min(theirs)}")
    if differences:
        raise XcompatError(
            f"The probe's result is not used: {differences[0]}. Start the app with `xcompat run`, "
            "or call xcompat.configure() before it changes its devices or libraries."
        )
