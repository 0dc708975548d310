"""Ask the real MIOpen whether it has a solver for a plain convolution. Nothing is compiled or launched."""

import ctypes
import functools
from typing import Any

from xcompat.detection import foreign
from xcompat.probing.supervisor import Reply
from xcompat.probing.tasks import CountSolvers
from xcompat.probing.worker.census import library_handle

DECLARATIONS = """
int miopenCreate(void **handle);
int miopenCreateTensorDescriptor(void **tensor);
int miopenSet4dTensorDescriptor(void *tensor, int type, int n, int c, int h, int w);
int miopenCreateConvolutionDescriptor(void **conv);
int miopenInitConvolutionDescriptor(void *conv, int mode, int, int, int, int, int, int);
int miopenConvolutionForwardGetSolutionCount(void *handle, void *w, void *x, void *conv, void *y, size_t *count);
int miopenConvolutionBackwardDataGetSolutionCount(void *handle, void *y, void *w, void *conv, void *x, size_t *count);
"""
_FLOAT32 = 1
_IMAGE, _WEIGHT = (2, 16, 16, 16), (16, 16, 3, 3)
_PADDING_STRIDE_DILATION = (1,) * 6


class _Refused(Exception):
    pass


def _call(path: str, name: str, *arguments: Any) -> None:
    function = foreign.function(DECLARATIONS, library_handle(path), name)
    if function is None:
        raise _Refused(f"the library has no {name}")
    if status := function(*arguments):
        raise _Refused(f"status {status} from {name}")


@functools.cache
def _created(path: str, kind: str, *shape: int) -> Any:
    """What the library made, in a form that is passed back as that same pointer."""
    _call(path, f"miopenCreate{kind}", address := ctypes.c_void_p())
    made = ctypes.c_char.from_address(address.value or 0)
    if shape:
        _call(path, "miopenSet4dTensorDescriptor", made, _FLOAT32, *shape)
    return made


def run(task: CountSolvers) -> Reply:
    path, count = task.path, ctypes.c_size_t()
    try:
        handle, conv = _created(path, ""), _created(path, "ConvolutionDescriptor")
        image, weight = (_created(path, "TensorDescriptor", *shape) for shape in (_IMAGE, _WEIGHT))
        _call(path, "miopenInitConvolutionDescriptor", conv, int(task.transposed), *_PADDING_STRIDE_DILATION)
        operands = (weight, image) if task.direction == "Forward" else (image, weight)
        _call(
            path, f"miopenConvolution{task.direction}GetSolutionCount", handle, *operands, conv, image, count
        )
    except _Refused as refusal:
        return Reply("unsupported", str(refusal))
    return Reply() if count.value else Reply("unsupported", "no solver applies")
