"""The fast path for scaled_dot_product_attention. Where it can, it calls the chosen backend itself."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary as is_overridden

from xcompat.ops import private
from xcompat.ops.attention.kernels import Attention, OnOperands
from xcompat.ops.fast_path import FastPath
from xcompat.ops.operation import Shortcut


class AttentionFastPath(FastPath):
    names = ("scaled_dot_product_attention",)

    def _stand_in(self, original: private.Kernel) -> private.Kernel:
        operation, lanes, modes = self._operation, self._lanes, private.dispatch_modes
        key_of, switches, autocast_dtype = operation.key, operation.switches, operation.autocast_dtype
        is_compiling, may_autocast = torch.compiler.is_dynamo_compiling, private.may_autocast

        def attention(
            query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0.0,
            is_causal: Any = False, *, scale: Any = None, enable_gqa: Any = False,
        ) -> Any:  # fmt: skip
            call = None
            if not (is_compiling() or modes()):
                try:
                    if not is_overridden(query):
                        call = key_of(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
                    brief = call, switches(), may_autocast() and autocast_dtype()
                    lane = lanes.get(brief)
                except private.FAILURES:  # Nested and batched tensors have no strides or no memory.
                    call = lane = None
                if lane:
                    try:
                        return lane(query, key, value, attn_mask)
                    except private.FAILURES:  # torch's own path has the right result, or the right error.
                        lanes[brief] = None
                elif call is None:
                    self._make_way(query, key, value, attn_mask)
            output = original(
                query, key, value, attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal,
                scale=scale, enable_gqa=enable_gqa,
            )  # fmt: skip
            is_new = call is not None and brief not in lanes and brief[1] == switches()
            if is_new and (shortcut := self._router.settled(call)):
                like = Attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
                self._remember(brief, like, shortcut)
            return output

        return attention

    def _lane(self, like: Attention, shortcut: Shortcut) -> OnOperands | None:
        operation = self._operation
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
