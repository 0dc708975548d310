"""Stand-ins for the six convolutions of torch.nn.functional."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary as is_overridden

from xcompat.routing import private, recovery
from xcompat.routing.tripwires.base import Tripwires, remember


class ConvolutionTripwires(Tripwires):
    names = tuple(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3))

    def _stand_in(self, original: private.Kernel) -> private.Kernel:
        harmless: set[Hashable] = set()
        is_compiling, may_autocast = torch.compiler.is_dynamo_compiling, private.may_autocast
        trip = private.run_while_compiling(lambda: self.trip())
        autocast_dtype, several_devices = self._router.operation.autocast_dtype, self._router.several_devices

        def first_of_its_kind(brief: Hashable, *args: Any, **kwargs: Any) -> Any:
            if not self._is_ours(*args[:3]):
                return original(*args, **kwargs)
            try:
                conv = self._describe(original.__name__, *args, **kwargs)
            except (TypeError, ValueError, AttributeError):
                return original(*args, **kwargs)
            output = self._router.run_if_harmless(conv, lambda: original(*args, **kwargs))
            if output is None:
                self.trip()
                return original(*args, **kwargs)
            remember(harmless, brief)
            return output

        def convolution(input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                trip()
                return original(input, weight, bias, *args, **kwargs)
            brief: Any = None
            known, was_tripped = False, self._tripped
            if type(input) is Tensor and type(weight) in private.PLAIN_TYPES and not is_overridden(input):
                try:
                    brief = (
                        input.shape, weight.shape, input.dtype, may_autocast() and autocast_dtype(),
                        several_devices and input.get_device(), str((args, kwargs)) if kwargs else args,
                    )  # fmt: skip
                    try:
                        known = brief in harmless
                    except TypeError:  # Sizes in a list.
                        brief = *brief[:-1], str((args, kwargs))
                        known = brief in harmless
                except RuntimeError:  # A nested tensor has no shape.
                    brief = None
            try:
                if known:
                    return original(input, weight, bias, *args, **kwargs)
                return first_of_its_kind(brief, input, weight, bias, *args, **kwargs)
            except RuntimeError as error:
                if (
                    was_tripped
                    or not isinstance(input, Tensor)
                    or not recovery.may_retry(error, input.device)
                ):
                    raise
            self.trip()
            return original(input, weight, bias, *args, **kwargs)

        return convolution

    def _describe(self, name: str, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The arguments of aten::_convolution, with operands that have no memory where autocast changes them."""
        transposed, dims = "transpose" in name, weight.dim() - 2
        order = ("output_padding", "groups", "dilation") if transposed else ("dilation", "groups")
        given = dict(zip(("bias", "stride", "padding", *order), args, strict=False)) | kwargs

        def each(option: str, default: int) -> list[int]:
            value = given.get(option, default)
            return [value] * dims if isinstance(value, int) else list(value)

        if isinstance(given.get("padding"), str):
            reach = zip(weight.shape[2:], each("dilation", 1), strict=False)
            given["padding"] = [(size - 1) * gap // 2 * (given["padding"] == "same") for size, gap in reach]
        operands = input if input.dim() > dims + 1 else input[None], weight, given.get("bias")
        operands = self._router.operation.autocast(
            operands, lambda tensor, dtype: tensor.new_empty((), dtype=dtype).expand(tensor.shape)
        )
        geometry = (
            each("stride", 1),
            each("padding", 0),
            each("dilation", 1),
            transposed,
            each("output_padding", 0),
        )
        operation = self._router.operation
        return operation.with_current_flags(operation.make([*operands, *geometry, given.get("groups", 1)]))
