"""Lanes for the six convolutions of torch.nn.functional.

The router takes the place of aten::convolution, and a lane enters one step below it, at aten::_convolution.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic as is_overridden

from xcompat.routing import private, recovery
from xcompat.routing.kernels.conv import Conv
from xcompat.routing.lanes.base import Lanes
from xcompat.routing.operation import tensors_in
from xcompat.routing.ops.convolution import is_native_by_flag
from xcompat.routing.router import Router, Shortcut

_NO_LANE = ()


class _Listener(threading.local):
    heard: list[tuple[Any, ...]] | None = None
    """While a stand-in asks for them: the calls that reach the router, as torch has completed and cast them."""


class ConvolutionLanes(Lanes):
    names = tuple(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3))

    def __init__(self, router: Router) -> None:
        self._listener, route, flags = _Listener(), router.kernel(), private.convolution_flags

        def kernel(*args: Any) -> Any:
            args += flags()
            if (
                private.is_tracing()
            ):  # TorchScript records the op below, and would record the router's insides.
                return private.convolve(*args)
            if (heard := self._listener.heard) is not None:
                heard.append(args)
            return route(*args)

        device_type = router.operation.device_type
        remove = private.override("aten::convolution", device_type, private.hidden_from_compiler(kernel))
        super().__init__(router)
        self._unregister.append(remove)

    def _stand_in(self, original: private.Kernel) -> private.Kernel:
        lanes, name = self._lanes, original.__name__
        below, flags, modes = private.convolve, private.convolution_flags, private.dispatch_modes
        is_compiling, may_autocast = torch.compiler.is_dynamo_compiling, private.may_autocast
        autocast_dtype, plain = self._router.operation.autocast_dtype, private.PLAIN_TYPES

        def convolution(input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or modes():
                return original(input, weight, bias, *args, **kwargs)
            if type(input) is not Tensor or type(weight) not in plain or is_overridden(input, weight, bias):
                self._make_way(input, weight, bias)
                return original(input, weight, bias, *args, **kwargs)
            benchmark, deterministic, enabled, tf32 = flags()
            try:
                brief = (
                    name, input.shape, weight.shape, input.stride(), weight.stride(), bias is None,
                    input.dtype, input.get_device(), enabled,
                    may_autocast() and autocast_dtype(), args, tuple(kwargs.items()) if kwargs else None,
                )  # fmt: skip
                lane = lanes.get(brief)
            except (RuntimeError, TypeError):  # A nested tensor has no shape, and a list of sizes no hash.
                lane = _NO_LANE
            if lane:
                stride, padding, dilation, transposed, extra, groups, enabled = lane
                try:
                    return below(
                        input, weight, bias, stride, padding, dilation, transposed, extra, groups,
                        benchmark, deterministic, enabled, tf32,
                    )  # fmt: skip
                except RuntimeError as error:
                    if not recovery.may_retry(error, input.device):
                        raise
                lanes.pop(brief, None)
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
        is_whole = len(heard) == 1 and heard[0][0].shape == args[0].shape
        # A size given as a tensor may change in place.
        if is_whole and not private.is_transformed() and not [*tensors_in([args[3:], *kwargs.values()])]:
            operation = self._router.operation
            if shortcut := self._router.settled(operation.key(*heard[0])):
                self._remember(brief, self._lane(operation.make(heard[0]), shortcut))
        return output

    def _lane(self, conv: Conv, shortcut: Shortcut) -> tuple[Any, ...]:
        """The call's geometry, and whether the library may have it."""
        operation = self._router.operation
        if operation.autocast_dtype() and not private.is_autocast(operation.function, operation.device_type):
            return _NO_LANE
        if shortcut.is_free:
            return *conv[3:9], conv.cudnn_enabled
        return (*conv[3:9], False) if shortcut.route == "native" and is_native_by_flag(conv) else _NO_LANE
