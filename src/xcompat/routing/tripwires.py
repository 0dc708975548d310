"""Light stand-ins in torch.nn.functional, for convolution and attention where no kernel must be kept away.

A Python kernel in the dispatcher costs a model that is bound by launches about a tenth of its time. A tripwire
only recognises calls that were harmless before, and brings the dispatcher's kernel in when it meets something
that it cannot handle from above: a refusal, a convolution to reroute, a tensor subclass, torch.compile, or a
faulty attention backend that is switched back on.
"""

from __future__ import annotations

import functools
import inspect
import numbers
import pkgutil
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function_unary as is_overridden

from xcompat.routing import private, recovery
from xcompat.routing.operation import tensors_in
from xcompat.routing.router import REMEMBERED_SIGNATURES, Router

_CONVOLUTIONS = tuple(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3))
NAMES = {
    "aten::_convolution": _CONVOLUTIONS,
    "aten::scaled_dot_product_attention": ("scaled_dot_product_attention",),
}
_NUMBER = (numbers.Real, Tensor)
_ATTENTION_OPTIONS: dict[str, Any] = {
    "dropout_p": _NUMBER,
    "is_causal": bool,
    "scale": (*_NUMBER, type(None)),
    "enable_gqa": bool,
}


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

    def __get__(self, *_: object) -> _Alias:
        return self  # Like a builtin, it does not bind as a method.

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
        if not all(map(private.has_memory, tensors)) or any(map(is_overridden, tensors)):
            self.trip()
            if not any(
                map(private.is_traced, tensors)
            ):  # A subclass or a mode may compare functions by identity.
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

    def _convolution(self, original: private.Kernel) -> private.Kernel:
        harmless: set[Hashable] = set()
        is_compiling, trip = (
            torch.compiler.is_dynamo_compiling,
            private.run_while_compiling(lambda: self.trip()),
        )
        autocast_dtype = self._router.operation.autocast_dtype

        def first_of_its_kind(brief: Hashable, *args: Any, **kwargs: Any) -> Any:
            if not self._is_ours(args[:3]):
                return original(*args, **kwargs)
            try:
                conv = self._describe_convolution(original.__name__, *args, **kwargs)
            except (TypeError, ValueError, AttributeError):
                return original(*args, **kwargs)
            output = self._router.run_if_harmless(conv, lambda: original(*args, **kwargs))
            if output is None:
                self.trip()
                return original(*args, **kwargs)
            _remember(harmless, brief)
            return output

        def convolution(input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                trip()
                return original(input, weight, bias, *args, **kwargs)
            brief, known, was_tripped = None, False, self._tripped
            if type(input) is Tensor and type(weight) in private.PLAIN_TYPES and not is_overridden(input):
                try:
                    geometry = str((args, kwargs)) if kwargs or list in map(type, args) else args
                    brief = (
                        input.shape,
                        weight.shape,
                        input.dtype,
                        input.get_device(),
                        geometry,
                        autocast_dtype(),
                    )
                    known = brief in harmless
                except (RuntimeError, TypeError):  # Nested tensors have no shape, and arrays no hash.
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

    def _attention(self, original: private.Kernel) -> private.Kernel:
        harmless: set[Hashable] = set()
        is_compiling, trip = (
            torch.compiler.is_dynamo_compiling,
            private.run_while_compiling(lambda: self.trip()),
        )
        operation = self._router.operation
        key_of, autocast_dtype = operation.key, operation.autocast_dtype

        def through_the_router(brief: Hashable, operands: tuple[Any, ...], args: Any, options: Any) -> Any:
            """Attention is made of other ops, so the router works on this side of autograd too."""
            if not self._is_ours(operands) or not self._is_well_formed(operands, args, options):
                return original(*operands, *args, **options)
            operands = operation.autocast(operands)
            with private.no_autocast():
                output = self._kernel(*operands, *args, **options)
            if self._router.is_harmless(key_of(*operands, *args, **options)):
                _remember(harmless, brief)
            return output

        def attention(
            query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **options: Any
        ) -> Any:
            if is_compiling():
                trip()
                return original(query, key, value, attn_mask, *args, **options)
            try:
                described = (
                    None if is_overridden(query) else key_of(query, key, value, attn_mask, *args, **options)
                )
                brief = described and (described, autocast_dtype())
                known = brief in harmless
            except (RuntimeError, TypeError):  # Nested and batched tensors have no strides or no memory.
                brief, known = None, False
            if known:
                try:
                    return original(query, key, value, attn_mask, *args, **options)
                except RuntimeError as error:
                    if not recovery.may_retry(error, query.device):
                        raise
                    harmless.discard(brief)
            return through_the_router(brief, (query, key, value, attn_mask), args, options)

        return attention

    def _is_well_formed(
        self, operands: tuple[Any, ...], args: tuple[Any, ...], options: dict[str, Any]
    ) -> bool:
        """Whether torch's parser, which the router does not pass through, would take the call."""
        parameters = self._router.operation.parameters[4:]
        positional = dict(
            zip((each.name for each in parameters if not each.keyword_only), args, strict=False)
        )
        if len(positional) < len(args) or positional.keys() & options.keys():
            return False
        given = positional | options
        return (
            all(isinstance(each, Tensor) for each in operands[:3])
            and isinstance(operands[3], Tensor | None)
            and {each.name for each in parameters}.issuperset(given)
            and all(isinstance(value, _ATTENTION_OPTIONS.get(name, object)) for name, value in given.items())
        )


def _remember(harmless: set[Hashable], key: Hashable) -> None:
    if len(harmless) > REMEMBERED_SIGNATURES:
        harmless.clear()
    if key is not None:
        harmless.add(key)
