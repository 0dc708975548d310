"""Which descriptors the loaded cuDNN or MIOpen can create."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from xcompat.detection.model import Library
from xcompat.errors import XcompatError
from xcompat.probing.results import Descriptor
from xcompat.probing.supervisor import Supervisor, Task

ENTRY = "xcompat.worker.census"
_SECONDS_EACH, _MOST_HANGS = 5.0, 3

_FORWARD = ("conv", "conv_transpose_backward_data")
_BACKWARD_FILTER = ("conv_backward_weight", "conv_transpose_backward_weight")
_BACKWARD_DATA = ("conv_transpose", "conv_backward_data")
_CONV = _FORWARD + _BACKWARD_FILTER + _BACKWARD_DATA
_GRAPH = (*_CONV, "sdpa", "sdpa_backward")
_RNN, _GRID = ("rnn", "rnn_backward"), ("grid_sample", "grid_sample_backward")

# In the order of cudnnBackendDescriptorType_t, each with the kinds of op that cannot do without it.
_BACKEND: tuple[tuple[str, tuple[str, ...]], ...] = (
    ("pointwise", ()),
    ("convolution", _CONV),
    ("engine", _CONV),
    ("engine configuration", _GRAPH),
    ("engine heuristics", _CONV),
    ("execution plan", _GRAPH),
    *((name, ()) for name in ("intermediate info", "knob choice", "knob info", "layout info")),
    ("convolution forward", _FORWARD),
    ("convolution backward-filter", _BACKWARD_FILTER),
    ("convolution backward-data", _BACKWARD_DATA),
    ("pointwise operation", ()),
    ("generate statistics", ()),
    ("operation graph", _GRAPH),
    ("variant pack", _GRAPH),
    ("tensor", _GRAPH),
    *(
        (name, ())
        for name in ["matmul", "matmul operation", "batch-norm finalize", "reduction", "reduction operation", "batch-norm backward-weights", "resample", "resample forward", "resample backward", "concat", "signal", "norm forward", "norm backward", "reshape", "random numbers", "random numbers operation", "kernel cache", "paged cache load", "block quantize", "block dequantize"]
    ),
)
_LEGACY = {
    "Tensor": (),
    "Filter": (),
    "Convolution": (),
    "RNN": _RNN,
    "Dropout": (),
    "SpatialTransformer": _GRID,
}
_MIOPEN = {"Tensor": _CONV, "Convolution": _CONV, "RNN": _RNN, "Dropout": (), "Pooling": ()}


class _Question(NamedTuple):
    api: Literal["cudnn-backend", "cudnn-legacy", "miopen"]
    name: str
    function: str
    number: int | None
    needed_by: tuple[str, ...]


def _questions(library: str) -> Iterator[_Question]:
    if library == "miopen":
        for name, needed_by in _MIOPEN.items():
            yield _Question("miopen", name, f"miopenCreate{name}Descriptor", None, needed_by)
        return
    for number, (name, needed_by) in enumerate(_BACKEND):
        yield _Question("cudnn-backend", name, "cudnnBackendCreateDescriptor", number, needed_by)
    for name, needed_by in _LEGACY.items():
        yield _Question("cudnn-legacy", name, f"cudnnCreate{name}Descriptor", None, needed_by)


def take_census(worker: Supervisor, libraries: Sequence[Library]) -> tuple[Descriptor, ...]:
    """Empty if no such library is loaded, or if it cannot be loaded alone (or cffi is missing)."""
    library = next((each for each in libraries if each.name in ("cudnn", "miopen") and each.path), None)
    found: list[Descriptor] = []
    with contextlib.suppress(XcompatError):
        for api, name, function, number, needed_by in _questions(library.name) if library else ():
            assert library is not None
            task = Task(ENTRY, {"path": library.path, "function": function, "number": number})
            reply = worker.run(task, min(worker.timeout, _SECONDS_EACH))
            if (
                reply["status"] == "inconclusive"
                or sum(each.status == "hang" for each in found) >= _MOST_HANGS
            ):
                break
            found.append(Descriptor(api, name, reply["status"], number, needed_by, reply.get("detail", "")))
    return tuple(found)
