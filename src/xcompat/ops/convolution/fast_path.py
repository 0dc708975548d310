"""The fast path for the six convolutions of torch.nn.functional.

The router takes the place of aten::convolution, and a lane enters one step below it, at aten::_convolution.
"""

from __future__ import annotations

import marshal
import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic as is_overridden

from xcompat.ops import private
from xcompat.ops.fast_path import FastPath
from xcompat.ops.private import (
    PLAIN_TYPES,
    convolve,
    cudnn_is_deterministic,
    cudnn_is_on,
    cudnn_searches,
    dispatch_modes,
    is_deterministic,
    may_autocast,
)

if TYPE_CHECKING:
    from xcompat.ops.convolution.kernels import Conv
    from xcompat.ops.gate import GateLike
    from xcompat.ops.operation import Shortcut

_NO_LANE = ()
_BY_VALUE = 2
"""marshal tells 1 from 1.0 and True, as torch's parser does. From version 3 its bytes depend on identity."""


def _is_plain(size: object) -> bool:
    """marshal writes numpy's numbers as bare bytes, which do not tell a valid one from an invalid one."""
    if isinstance(size, (tuple, list)):
        return all(map(_is_plain, size))
    return type(size) in (int, str)


class _Listener(threading.local):
    heard: list[tuple[Any, ...]] | None = None
    """While a stand-in asks for them: the calls that reach the router, as torch has completed and cast them."""


class ConvolutionFastPath(FastPath):
    names = tuple(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3))

    def __init__(self, gate: GateLike) -> None:
        self._listener, route, flags = _Listener(), gate.kernel(), private.convolution_flags

        def kernel(*args: Any) -> Any:
            args += flags()
            # TorchScript records the op below, and would record the router's insides.
            if private.is_tracing():
                gate.test_open_subjects()
                return convolve(*args)
            if (heard := self._listener.heard) is not None:
                heard.append(args)
            return route(*args)

        super().__init__(gate)
        hidden = private.hidden_from_compiler(kernel)
        self._unregister.append(private.override("aten::convolution", gate.device_type, hidden))

    def _stand_in(self, original: private.Kernel) -> private.Kernel:
        lanes, name = self._lanes, original.__name__
        autocast_dtype = private.autocast_reader(self._gate.device_type)
        is_compiling = torch.compiler.is_dynamo_compiling

        def convolution(input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(input, weight, bias, *args, **kwargs)
            if is_overridden(input, weight, bias):
                return self._by_its_own_name(original, input, weight, bias, *args, **kwargs)
            if type(input) is not Tensor or type(weight) not in PLAIN_TYPES or dispatch_modes():
                return original(input, weight, bias, *args, **kwargs)
            try:
                brief = (
                    name, input.shape, weight.shape, input.stride(), weight.stride(), bias is None,
                    input.dtype, input.get_device(), cudnn_is_on(),
                    may_autocast() and autocast_dtype(), marshal.dumps((args, kwargs), _BY_VALUE),
                )  # fmt: skip
                lane = lanes.get(brief)
            except private.FAILURES:  # A nested tensor, or a size of a type of its own.
                lane = _NO_LANE
            if lane:
                stride, padding, dilation, transposed, extra, groups, use_library, tf32 = lane
                try:
                    return convolve(
                        input, weight, bias, stride, padding, dilation, transposed, extra, groups,
                        cudnn_searches(), cudnn_is_deterministic() or is_deterministic(), use_library,
                        private.convolves_in_tf32() if tf32 is None else tf32,
                    )  # fmt: skip
                except private.FAILURES:  # torch's own path has the right result, or the right error.
                    lane = lanes[brief] = _NO_LANE
            if lane is _NO_LANE:
                return original(input, weight, bias, *args, **kwargs)
            return self._learn(brief, original, input, weight, bias, *args, **kwargs)

        return convolution

    def _learn(self, brief: Hashable, original: private.Kernel, *args: Any, **kwargs: Any) -> Any:
        heard = self._listener.heard = []
        try:
            output = original(*args, **kwargs)
        finally:
            self._listener.heard = None
        # torch batches, pads and splits some calls first, and those have no lane.
        is_whole = self._is_open and len(heard) == 1 and heard[0][0].shape == args[0].shape
        if is_whole and not private.is_transformed() and _is_plain([args[3:], *kwargs.values()]):
            router = self._gate.router()
            if router and (shortcut := router.settled(router.operation.key(*heard[0]))):
                self._remember(brief, router.operation, heard[0], shortcut)
        return output

    def _lane(self, operation: Any, conv: Conv, shortcut: Shortcut) -> tuple[Any, ...]:
        """The call's geometry, whether the library may have it, and the TF32 flag unless that must be read."""
        from xcompat.ops.convolution.routes import is_native_by_flag

        if operation.autocast_dtype() and not private.is_autocast(operation.function, operation.device_type):
            return _NO_LANE
        if not shortcut.is_free and not (shortcut.route == "native" and is_native_by_flag(conv)):
            return _NO_LANE
        geometry = (tuple(each) if isinstance(each, list) else each for each in conv[3:9])
        # The flag is slow to read, and matters only to float32.
        tf32 = None if conv.input.dtype == torch.float32 else conv.allow_tf32
        return *geometry, shortcut.is_free and conv.cudnn_enabled, tf32
