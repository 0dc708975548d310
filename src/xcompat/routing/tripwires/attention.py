"""A stand-in for scaled_dot_product_attention. That op is made of others, so its router also works from here."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary as is_overridden

from xcompat.routing import private, recovery
from xcompat.routing.kernels.attention import ALIGNMENT, describe_mask
from xcompat.routing.tripwires.base import Tripwires, remember

_NUMBER = (numbers.Real, Tensor)
_POSITIONAL = ("dropout_p", "is_causal")
_OPTIONS: dict[str, Any] = {
    "dropout_p": _NUMBER,
    "is_causal": bool,
    "scale": (*_NUMBER, type(None)),
    "enable_gqa": bool,
}


@functools.lru_cache(maxsize=64)
def _parses(known: tuple[str, ...], named: tuple[str, ...], *types: type) -> bool:
    """Whether torch's parser, which the router does not pass through, would take options of these types."""
    names = (*_POSITIONAL[: len(types) - len(named)], *named)
    return len(set(names)) == len(types) and all(
        name in known and issubclass(kind, _OPTIONS.get(name, object))
        for name, kind in zip(names, types, strict=True)
    )


class AttentionTripwire(Tripwires):
    names = ("scaled_dot_product_attention",)

    def _stand_in(self, original: private.Kernel) -> private.Kernel:
        harmless: set[Hashable] = set()
        routed: set[Hashable] = set()
        is_compiling, may_autocast = torch.compiler.is_dynamo_compiling, private.may_autocast
        trip, is_grad_enabled = private.run_while_compiling(lambda: self.trip()), torch.is_grad_enabled
        router, kernel, several_devices = self._router, self._router.kernel(), self._router.several_devices
        operation, known = router.operation, tuple(each.name for each in router.operation.parameters[4:])

        def through_the_router(brief: Hashable, operands: tuple[Any, ...], args: Any, options: Any) -> Any:
            seen = brief in routed and not self._tripped and operands[0].device.type == operation.device_type
            ours = seen or (
                self._is_ours(*operands)
                and all(isinstance(each, Tensor) for each in operands[: 3 + (operands[3] is not None)])
            )
            if not ours or not _parses(known, tuple(options), *map(type, (*args, *options.values()))):
                return original(*operands, *args, **options)
            if may_autocast():
                operands = operation.autocast(operands)
                with private.no_autocast():
                    output = kernel(*operands, *args, **options)
            else:
                output = kernel(*operands, *args, **options)
            if not seen:
                is_harmless = router.is_harmless(operation.key(*operands, *args, **options))
                remember(harmless if is_harmless else routed, brief)
            return output

        def attention(
            query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **options: Any
        ) -> Any:
            if is_compiling():
                trip()
                return original(query, key, value, attn_mask, *args, **options)
            brief, is_known = None, False
            plain_mask = attn_mask is None or type(attn_mask) is Tensor
            if type(query) is type(key) is type(value) is Tensor and plain_mask and not is_overridden(query):
                try:
                    # All that a guard or a tuned choice depends on.
                    brief = (
                        query.shape, key.shape, value.shape, query.stride(), key.stride(), value.stride(),
                        (query.data_ptr() | key.data_ptr() | value.data_ptr()) % ALIGNMENT,
                        query.dtype, options.get("scale"), attn_mask is None or describe_mask(attn_mask),
                        is_grad_enabled() and (query.requires_grad, key.requires_grad, value.requires_grad),
                        may_autocast() and (operation.autocast_dtype(), key.dtype, value.dtype),
                        several_devices and query.get_device(),
                    )  # fmt: skip
                    is_known = brief in harmless
                except (RuntimeError, TypeError):  # Nested and batched tensors have no strides or no memory.
                    brief = None
            if is_known:
                try:
                    return original(query, key, value, attn_mask, *args, **options)
                except RuntimeError as error:
                    if not recovery.may_retry(error, query.device):
                        raise
                    harmless.discard(brief)
            return through_the_router(brief, (query, key, value, attn_mask), args, options)

        return attention
