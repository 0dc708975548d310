"""Which descriptors the loaded cuDNN or MIOpen can create."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from xcompat.detection.model import Library
from xcompat.errors import XcompatError
from xcompat.ops import OPS
from xcompat.probing.results import Descriptor
from xcompat.probing.supervisor import Supervisor
from xcompat.probing.tasks import CreateDescriptor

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


def _needed_by(descriptor: int | str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(op.kind for op in OPS.values() if descriptor in op.descriptors))


class _Question(NamedTuple):
    api: Literal["cudnn-backend", "cudnn-legacy", "miopen"]
    name: str
    function: str
    number: int | None
    needed_by: tuple[str, ...]


def _questions(library: str) -> Iterator[_Question]:
    if library == "miopen":
        for name in _MIOPEN:
            yield _Question(
                "miopen", name, f"miopenCreate{name}Descriptor", None, _needed_by(f"miopen{name}")
            )
        return
    for number, name in _BACKEND.items():
        yield _Question("cudnn-backend", name, "cudnnBackendCreateDescriptor", number, _needed_by(number))
    for name in _LEGACY:
        yield _Question(
            "cudnn-legacy", name, f"cudnnCreate{name}Descriptor", None, _needed_by(f"cudnn{name}")
        )


def take_census(worker: Supervisor, libraries: Sequence[Library]) -> tuple[Descriptor, ...]:
    """Empty if no such library is loaded, or if it cannot be loaded alone."""
    library = next((each for each in libraries if each.name in ("cudnn", "miopen") and each.path), None)
    if library is None:
        return ()
    found: list[Descriptor] = []
    with contextlib.suppress(XcompatError):
        for api, name, function, number, needed_by in _questions(library.name):
            task = CreateDescriptor(str(library.path), function, number)
            reply = worker.run(task, min(worker.timeout, _SECONDS_EACH))
            if reply.status == "inconclusive":
                break
            found.append(Descriptor(api, name, reply.status, number, needed_by, reply.detail))
            if sum(each.status == "hang" for each in found) >= _MOST_HANGS:
                break
    return tuple(found)
