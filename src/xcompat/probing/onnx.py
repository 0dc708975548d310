"""onnxruntime's providers, where it is installed."""

from __future__ import annotations

from xcompat.detection.model import Device
from xcompat.probing.results import Report
from xcompat.probing.tasks import TorchWorker


def with_providers(report: Report, worker: TorchWorker, device: Device) -> Report:
    return report
