"""onnxruntime's providers, where it is installed."""

import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import replace

from xcompat.detection.model import Device
from xcompat.ops import cases_for
from xcompat.probing.results import BROKEN, OnnxRuntime, ProviderResult, Report, Status
from xcompat.probing.tasks import ListProviders, OnnxCase, TorchWorker
from xcompat.process.scratch import NOWHERE, scratch_folder
from xcompat.text import listing

CPU, CUDA, ROCM = "CPUExecutionProvider", "CUDAExecutionProvider", "ROCMExecutionProvider"
_OPS = {"conv2d": "Conv", "conv_transpose2d": "ConvTranspose"}
_REMOTE = ("AzureExecutionProvider",)
_OPTIONS: dict[str, tuple[dict[str, str], ...]] = {
    CUDA: (
        {},
        {"cudnn_conv_algo_search": "HEURISTIC"},
        {"cudnn_conv_algo_search": "DEFAULT", "cudnn_conv_use_max_workspace": "0"},
    ),
    ROCM: ({}, {"miopen_conv_use_max_workspace": "0"}),
    "DmlExecutionProvider": ({},),
    CPU: ({},),
}
"""The providers to try, each with its options in order. Others compile each model, which takes too long."""


def with_providers(report: Report, worker: TorchWorker, device: Device) -> Report:
    if "onnxruntime" not in sys.modules and importlib.util.find_spec("onnxruntime") is None:
        return report
    worker.use(replace(device, id="cpu"))  # onnxruntime may work on a card that torch cannot start.
    found = worker.run(ListProviders(), worker.start_timeout)
    if found.status != "ok":
        return replace(report, onnxruntime=OnnxRuntime(failure=found.detail))
    torch = report.environment.torch
    # A torch that was built for a GPU is on the CPU because the user said so, or because the GPU is unfit.
    spare_the_gpu = device.runtime == "cpu" and torch is not None and bool(torch.cuda or torch.hip)
    attempts: list[ProviderResult] = []
    with scratch_folder() as scratch:
        if scratch == NOWHERE:  # onnxruntime says which provider ran only in a file.
            return report
        for provider in found.names:
            if provider == CPU or (provider in _OPTIONS and not spare_the_gpu):
                attempts += _attempts(worker, provider, device, scratch)
            elif provider not in _REMOTE:
                attempts.append(ProviderResult(provider, {}, "unsupported", detail="not tested"))
    return replace(report, onnxruntime=OnnxRuntime(found.version, tuple(attempts)))


def _attempts(worker: TorchWorker, provider: str, device: Device, scratch: str) -> Iterator[ProviderResult]:
    index = (device.id or "").partition(":")[2]
    card = {"device_id": index} if provider in (CUDA, ROCM) and index not in ("", "0") else {}
    for options in _OPTIONS[provider]:
        result = _attempt(worker, provider, card | options, scratch)
        if provider != CPU:
            worker.restart()  # Its libraries, memory and errors must not reach the next test.
        yield result
        if result.status not in BROKEN or result.fallback in ("session", "node"):
            return


def _attempt(worker: TorchWorker, provider: str, options: dict[str, str], scratch: str) -> ProviderResult:
    dtypes = ("float32",) if provider == CPU else ("float32", "float16")
    kinds = {f"{node} in {dtype}": (op, dtype) for dtype in dtypes for op, node in _OPS.items()}
    on_cpu: dict[str, bool] = {}
    for kind, (op, dtype) in kinds.items():
        for name, call in cases_for(op, dtype).items():
            task = OnnxCase(call, provider, options, scratch)
            reply = worker.run(task, None if on_cpu else worker.start_timeout)
            if reply.status != "ok":
                evidence = reply.detail, reply.stderr, reply.fallback
                return ProviderResult(provider, options, reply.status, f"{kind}, {name}", *evidence)
            on_cpu[kind] = on_cpu.get(kind, False) or reply.on_cpu
    left = [kind for kind in kinds if on_cpu[kind]]
    if not left:
        return ProviderResult(provider, options, "ok")
    status: Status = "error" if len(left) == len(kinds) else "slow"
    detail = f"silently leaves {'the convolutions' if status == 'error' else listing(left)} to the CPU"
    return ProviderResult(provider, options, status, detail=detail, fallback="node")
