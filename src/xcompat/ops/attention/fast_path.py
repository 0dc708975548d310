"""The fast path for scaled_dot_product_attention. Where it can, it calls the chosen backend itself."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic as is_overridden

from xcompat.ops import private
from xcompat.ops.attention.quirks import ALIGNMENT
from xcompat.ops.fast_path import FastPath

if TYPE_CHECKING:
    from xcompat.ops.attention.kernels import Attention, OnOperands
    from xcompat.ops.gate import GateLike, Steps
    from xcompat.ops.operation import Shortcut

_OPTIONS = ("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_KEPT_AT_HAND = 256


def _call(original: private.Kernel, args: tuple[Any, ...]) -> Any:
    return original(*args[:3], **dict(zip(_OPTIONS, args[3:], strict=True)))


class AttentionFastPath(FastPath):
    names = ("scaled_dot_product_attention",)

    def __init__(self, gate: GateLike) -> None:
        self._at_hand: dict[tuple[int, int], tuple[Any, ...]] = {}
        """By the operands' sizes: a lane for a call with no mask, gradient or autocast, and how to know another."""
        super().__init__(gate)
        self._unregister.append(self._at_hand.clear)

    def _stand_in(self, original: private.Kernel) -> private.Kernel:
        at_hand, switches, is_compiling = (
            self._at_hand,
            private.attention_switches(),
            torch.compiler.is_dynamo_compiling,
        )

        def attention(
            query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0.0,
            is_causal: Any = False, *, scale: Any = None, enable_gqa: Any = False,
        ) -> Any:  # fmt: skip
            if is_compiling():
                run = original
            elif is_overridden(query, key, value, attn_mask):
                run = functools.partial(self._by_its_own_name, original)
            else:
                try:
                    if attn_mask is None and (known := at_hand.get((query.numel(), key.numel()))):
                        fits, causal, gqa, rest, lane = known
                        if (
                            fits(query, key, value) and is_causal is causal and enable_gqa is gqa
                            and (dropout_p, scale, switches()) == rest
                            and not (query.data_ptr() | key.data_ptr() | value.data_ptr()) % ALIGNMENT
                        ):  # fmt: skip
                            return lane(query, key, value, None)
                except private.FAILURES:  # The longer way has the right result, or the right error.
                    at_hand.clear()
                call = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
                return self._looked_up(original, call)
            return run(
                query, key, value, attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal,
                scale=scale, enable_gqa=enable_gqa,
            )  # fmt: skip

        return attention

    def _looked_up(self, original: private.Kernel, args: tuple[Any, ...]) -> Any:
        if (router := self._gate.router()) is None:
            return _call(original, args)
        lanes, operation = self._lanes, router.operation
        try:
            call = None if private.dispatch_modes() else operation.key(*args)
            brief = call, operation.switches(), private.may_autocast() and operation.autocast_dtype()
            lane = lanes.get(brief)
        except Exception:  # Nested and batched tensors have no strides or no memory.
            call = lane = None
        if lane:
            try:
                output = lane(*args[:4])
            except private.FAILURES:  # torch's own path has the right result, or the right error.
                lanes[brief] = None
            else:
                if args[3] is None and not brief[2]:
                    self._keep_at_hand(operation.make(args), brief[1], lane)
                return output
        output = _call(original, args)
        is_new = call is not None and brief not in lanes and brief[1] == operation.switches()
        if is_new and (shortcut := router.settled(call)):
            self._remember(brief, operation, args, shortcut)
        return output

    def _keep_at_hand(self, like: Attention, switches: object, lane: OnOperands) -> None:
        operands, size = like[:3], (like.query.numel(), like.key.numel())
        if size in self._at_hand or any(
            each.requires_grad or each.data_ptr() % ALIGNMENT for each in operands
        ):
            return
        if len(self._at_hand) > _KEPT_AT_HAND:
            self._at_hand.clear()
        with contextlib.suppress(*private.FAILURES):
            rest = like.dropout, like.scale, switches
            self._at_hand[size] = private.metadata_check(*operands), like.causal, like.gqa, rest, lane

    def _lane(self, operation: Any, like: Attention, shortcut: Shortcut) -> OnOperands | None:
        dtype = operation.autocast_dtype()
        if dtype and any(each is not None and each.dtype not in (dtype, torch.bool) for each in like[:4]):
            return None
        run: OnOperands = operation.on_operands(like, shortcut.route, shortcut.run)
        if dtype is None:
            return run

        def as_autocast_would(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            with private.no_autocast():
                return run(query, key, value, mask)

        return as_autocast_would


def intercept(gate: GateLike, fast: bool) -> Steps:
    yield from gate.override()
    if fast:
        yield AttentionFastPath(gate).remove
