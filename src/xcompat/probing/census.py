"""Which descriptors the loaded cuDNN or MIOpen can create, and whether MIOpen starts and has solvers."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from xcompat.detection.model import Library
from xcompat.errors import XcompatError
from xcompat.ops import OPS
from xcompat.probing.results import Descriptor
from xcompat.probing.supervisor import Reply, Supervisor, Task
from xcompat.probing.tasks import CountSolvers, CreateDescriptor

ENTRY = CreateDescriptor.module
_SECONDS_EACH, _MOST_HANGS = 5.0, 3

# cudnnBackendDescriptorType_t in cuDNN 9.19.
_BACKEND = {
    0: "pointwise",
    1: "convolution",
    2: "engine",
    3: "engine configuration",
    4: "engine heuristics",
    5: "execution plan",
    6: "intermediate info",
    7: "knob choice",
    8: "knob info",
    9: "layout info",
    10: "convolution forward",
    11: "convolution backward-filter",
    12: "convolution backward-data",
    13: "pointwise operation",
    14: "generate statistics",
    15: "operation graph",
    16: "variant pack",
    17: "tensor",
    18: "matmul",
    19: "matmul operation",
    20: "batch-norm finalize",
    21: "reduction",
    22: "reduction operation",
    23: "batch-norm backward-weights",
    24: "resample",
    25: "resample forward",
    26: "resample backward",
    27: "concat",
    28: "signal",
    29: "norm forward",
    30: "norm backward",
    31: "reshape",
    32: "random numbers",
    33: "random numbers operation",
    34: "kernel cache",
    35: "paged cache load",
    36: "block quantize",
    37: "block dequantize",
    38: "device properties",
    39: "expand band matrix",
    40: "contract band matrix",
    41: "attention forward",
    42: "grouped matmul for experts",
    43: "attention backward",
}
_LEGACY = ("Tensor", "Filter", "Convolution", "RNN", "Dropout", "SpatialTransformer")
_MIOPEN = ("Tensor", "Convolution", "RNN", "Dropout", "Pooling")


def _needed_by(*descriptors: int | str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(op.kind for op in OPS.values() if {*descriptors} & {*op.descriptors}))


_Questions = Iterator[tuple[Descriptor, Task[Reply]]]


def _cudnn_questions(path: str) -> _Questions:
    for number, name in _BACKEND.items():
        subject = Descriptor("cudnn-backend", name, "ok", number, _needed_by(number))
        yield subject, CreateDescriptor(path, "cudnnBackendCreateDescriptor", number)
    for name in _LEGACY:
        subject = Descriptor("cudnn-legacy", name, "ok", None, _needed_by(f"cudnn{name}"))
        yield subject, CreateDescriptor(path, f"cudnnCreate{name}Descriptor", None)


def _miopen_questions(path: str) -> _Questions:
    """Its descriptors are only memory: they pass even where MIOpen cannot start."""
    for name in _MIOPEN:
        subject = Descriptor("miopen", name, "ok", None, _needed_by(f"miopen{name}"))
        yield subject, CreateDescriptor(path, f"miopenCreate{name}Descriptor", None)
    users = _needed_by(*(f"miopen{name}" for name in _MIOPEN))
    yield (
        Descriptor("miopen-handle", "handle", "ok", None, users),
        CreateDescriptor(path, "miopenCreate", None),
    )
    # The same ops need these as need cuDNN's descriptors of that number.
    for name, number, task in (
        ("forward", 10, CountSolvers(path, "Forward")),
        ("backward-data", 12, CountSolvers(path, "BackwardData")),
        ("transposed", 12, CountSolvers(path, "Forward", transposed=True)),
    ):
        yield Descriptor("miopen-solver", f"{name} convolution", "ok", None, _needed_by(number)), task


def take_census(worker: Supervisor, libraries: Sequence[Library]) -> tuple[Descriptor, ...]:
    """Empty if no such library is loaded, or if it cannot be loaded alone."""
    paths = {each.name: each.path for each in reversed(libraries) if each.path}
    if "cudnn" in paths:  # Under ZLUDA, MIOpen is loaded too, and may come first.
        questions = _cudnn_questions(paths["cudnn"])
    elif "miopen" in paths:
        questions = _miopen_questions(paths["miopen"])
    else:
        return ()
    found: list[Descriptor] = []
    with contextlib.suppress(XcompatError):
        for subject, task in questions:
            starts_gpu = subject.api in ("miopen-handle", "miopen-solver")
            reply = worker.run(
                task, worker.start_timeout if starts_gpu else min(worker.timeout, _SECONDS_EACH)
            )
            if reply.status == "inconclusive":
                break
            found.append(replace(subject, status=reply.status, detail=reply.detail))
            hangs = sum(each.status == "hang" for each in found)
            if hangs >= _MOST_HANGS or (subject.api == "miopen-handle" and reply.status != "ok"):
                break
    return tuple(found)
