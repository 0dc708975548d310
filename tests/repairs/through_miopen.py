"""Makes the real MIOpen search for, compile and launch each convolution before oneDNN computes it.

The calls are those of torch's ROCm build. Nothing executes in that MIOpen, so only its errors count.
"""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_size_t, c_void_p

_TYPES = {"torch.float16": 0, "torch.float32": 1, "torch.bfloat16": 5}


@functools.cache
def _library():
    library = ctypes.CDLL("libMIOpen.so.1")
    library.miopenGetErrorString.restype = ctypes.c_char_p
    return library


def _call(function, *arguments):
    if status := getattr(_library(), f"miopen{function}")(*arguments):
        raise RuntimeError(_library().miopenGetErrorString(status).decode())


def _create(kind):
    _call(f"Create{kind}", byref(made := c_void_p()))
    return made


_handle = functools.cache(lambda: _create(""))


def _ints(values):
    return (c_int * len(values))(*values)


def _operand(tensor):
    described = _create("TensorDescriptor")
    layout = _ints(tensor.shape), _ints(tensor.stride())
    _call("SetTensorDescriptor", described, _TYPES[str(tensor.dtype)], tensor.dim(), *layout)
    return described, c_void_p(tensor.data_ptr())


def convolve(input, weight, output, padding, stride, dilation, groups):
    tensors = [each.new_zeros(each.shape) for each in (input, weight, output)]
    x, w, y = map(_operand, tensors)
    conv = _create("ConvolutionDescriptor")
    _call("InitConvolutionNdDescriptor", conv, len(padding), *map(_ints, (padding, stride, dilation)), 0)
    _call("SetConvolutionGroupCount", conv, groups)
    _call("ConvolutionForwardGetWorkSpaceSize", _handle(), w[0], x[0], conv, y[0], byref(size := c_size_t()))
    space, best = (ctypes.create_string_buffer(size.value + 1), size), (c_int * 4)()
    _call("FindConvolutionForwardAlgorithm", _handle(), *x, *w, conv, *y, 1, byref(c_int()), best, *space, 0)
    one, zero = byref(c_float(1)), byref(c_float(0))
    _call("ConvolutionForward", _handle(), one, *x, *w, conv, best[0], zero, *y, *space)


def install():
    from xcompat.ops import private

    onednn = private.current_kernel("aten::mkldnn_convolution", "cpu")

    def kernel(input, weight, bias, *geometry):
        output = onednn(input, weight, bias, *geometry)
        convolve(input, weight, output, *geometry)
        return output

    return private.override("aten::mkldnn_convolution", "cpu", kernel)
