"""Light stand-ins in torch.nn.functional, for convolution and attention where no kernel must be kept away.

A Python kernel in the dispatcher costs a model that is bound by launches about a tenth of its time. A tripwire
only recognises calls that were harmless before, and brings the dispatcher's kernel in when it meets something
that it cannot handle from above: a refusal, a convolution to reroute, a tensor subclass, torch.compile, or a
faulty attention backend that is switched back on.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xcompat.routing import private, recovery
from xcompat.routing.kernels.attention import ALIGNMENT, describe_mask
from xcompat.routing.operation import map_tensors, tensors_in
from xcompat.routing.router import Router

_CONVOLUTIONS = tuple(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3))
NAMES = {
    "aten::_convolution": _CONVOLUTIONS,
    "aten::scaled_dot_product_attention": ("scaled_dot_product_attention",),
}
_REMEMBERED = 8192


def can_stand_in(function: str) -> bool:
    """Not where the app has replaced a function already, since it may later put torch's own back."""
    untouched = function in NAMES and all(inspect.isbuiltin(getattr(F, name)) for name in NAMES[function])
    return untouched and hasattr(torch, "get_autocast_dtype")  # torch 2.4, which has all that they use.


class _Alias(functools.partial[Any]):
    """Equal to torch's function, so that tables keyed by either one find both."""

    __wrapped__: Any
    __name__: str

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"torch.nn.functional:{self.__name__}",)


class Tripwires:
    def __init__(self, router: Router, register_kernel: Callable[[], None]) -> None:
        self._router, self._register_kernel = router, register_kernel
        self._kernel = router.kernel()
        self._device_type = router.operation.device_type
        self._tripped, self._tripping = False, threading.Lock()
        self._aliases: dict[str, _Alias] = {}
        self._unregister: list[Callable[[], object]] = []
        for name in NAMES[router.operation.function]:
            original = getattr(F, name)
            make = self._convolution if name in _CONVOLUTIONS else self._attention
            alias = self._aliases[name] = _Alias(make(original))
            functools.update_wrapper(alias, original)
            self._unregister.append(private.alias_in_torchscript(alias, name))
            setattr(F, name, alias)

    def trip(self) -> None:
        with self._tripping:  # No thread may go on before the kernel is in place.
            if not self._tripped:
                self._register_kernel()
                self._tripped = True

    def remove(self) -> None:
        """Someone who has wrapped a tripwire keeps it, but from now on it only passes calls through."""
        self._tripped = True
        self._restore_names()
        while self._unregister:
            self._unregister.pop()()

    def _restore_names(self) -> None:
        for name, alias in self._aliases.items():
            if getattr(F, name) is alias:
                setattr(F, name, alias.__wrapped__)

    def _is_ours(self, operands: Any) -> bool:
        """Whether a call can be judged from here. If it needs the dispatcher's kernel, that is now in place."""
        tensors = list(tensors_in(operands))
        if not all(map(private.has_memory, tensors)):
            self.trip()
            if not any(map(private.is_traced, tensors)):  # A subclass may compare functions by identity.
                self._restore_names()
        if (
            self._tripped
            or not isinstance(operands[0], Tensor)
            or operands[0].device.type != self._device_type
        ):
            return False
        if private.is_transformed() or any(each.is_nested for each in tensors):
            self.trip()
        return not self._tripped

    def _autocast_dtype(self) -> torch.dtype | None:
        return (
            torch.get_autocast_dtype(self._device_type)
            if torch.is_autocast_enabled(self._device_type)
            else None
        )

    def _cast(self, values: Any, cast: Callable[[Tensor, torch.dtype], Tensor]) -> Any:
        """As autocast would, further down."""
        dtype = self._autocast_dtype()
        if dtype is None:
            return values
        eligible = (torch.float32, torch.float16, torch.bfloat16)
        return map_tensors(lambda each: cast(each, dtype) if each.dtype in eligible else each, values)

    def _describe_convolution(
        self, name: str, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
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
        operands = self._cast(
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

    def _convolution(self, original: private.Kernel) -> private.Kernel:
        harmless: set[Hashable] = set()
        is_compiling, trip = (
            torch.compiler.is_dynamo_compiling,
            private.run_while_compiling(lambda: self.trip()),
        )

        def first_of_its_shape(*args: Any, **kwargs: Any) -> Any:
            if not self._is_ours((*args, *kwargs.values())):
                return original(*args, **kwargs)
            try:
                conv = self._describe_convolution(original.__name__, *args, **kwargs)
            except (TypeError, ValueError, AttributeError):
                return original(*args, **kwargs)
            output = self._router.run_if_harmless(conv, lambda: original(*args, **kwargs))
            if output is None:
                self.trip()
                return original(*args, **kwargs)
            _remember(harmless, (args[0].shape, args[1].shape))
            return output

        def convolution(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                trip()
                return original(input, weight, *args, **kwargs)
            try:
                if (
                    type(input) is Tensor
                    and type(weight) in private.PLAIN_TYPES
                    and (input.shape, weight.shape) in harmless
                ):
                    return original(input, weight, *args, **kwargs)
                return first_of_its_shape(input, weight, *args, **kwargs)
            except RuntimeError as error:
                if self._tripped or not recovery.is_recoverable(error):
                    raise
            self.trip()
            return original(input, weight, *args, **kwargs)

        return convolution

    def _attention(self, original: private.Kernel) -> private.Kernel:
        harmless: set[Hashable] = set()
        is_compiling, trip = (
            torch.compiler.is_dynamo_compiling,
            private.run_while_compiling(lambda: self.trip()),
        )
        operation = self._router.operation
        names = {parameter.name for parameter in operation.parameters[4:]}

        def through_the_router(brief: Hashable, operands: tuple[Any, ...], args: Any, options: Any) -> Any:
            """Attention is made of other ops, so the router works on this side of autograd too."""
            well_called = all(isinstance(each, Tensor) for each in operands[:3]) and names.issuperset(options)
            if not self._is_ours(operands) or not well_called or len(args) > 2:
                return original(*operands, *args, **options)
            operands = self._cast(operands, Tensor.to)
            with private.no_autocast():
                output = self._kernel(*operands, *args, **options)
            if brief is not None and self._router.is_harmless(operation.key(*operands, *args, **options)):
                _remember(harmless, brief)
            return output

        def attention(
            query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **options: Any
        ) -> Any:
            if is_compiling():
                trip()
                return original(query, key, value, attn_mask, *args, **options)
            brief = None
            try:
                plain_mask = attn_mask is None or type(attn_mask) is Tensor
                if plain_mask and type(query) is type(key) is type(value) is Tensor:
                    brief = (
                        query.shape, key.shape, query.stride(), key.stride(), value.stride(), query.dtype,
                        (query.data_ptr() | key.data_ptr() | value.data_ptr()) % ALIGNMENT, options.get("scale"),
                        query.requires_grad or key.requires_grad or value.requires_grad,
                        attn_mask is not None and describe_mask(attn_mask),
                    )  # fmt: skip
                    if brief in harmless:
                        return original(query, key, value, attn_mask, *args, **options)
            except RuntimeError as error:  # Nested and batched tensors have no strides or no memory.
                if brief is not None and not recovery.is_recoverable(error):
                    raise
                harmless.discard(brief)
            return through_the_router(brief, (query, key, value, attn_mask), args, options)

        return attention


def _remember(harmless: set[Hashable], key: Hashable) -> None:
    if len(harmless) > _REMEMBERED:
        harmless.clear()
    harmless.add(key)
