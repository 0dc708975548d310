"""scaled_dot_product_attention. It is intercepted above its backends, so `sdpa_kernel` cannot undo a route."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from xcompat.ops import FUSED_ATTENTION, private
from xcompat.ops.attention import kernels
from xcompat.ops.attention.guards import GUARDS
from xcompat.ops.attention.kernels import ALIGNMENT, HEADS_INSIDE, Attention, OnOperands
from xcompat.ops.operation import HALF_TYPES, Operation, needs_grad

_UNFUSED = {"chunked": kernels.plain, "math": kernels.on_math_backend}
_BYTES_PER_SCORE = 16
"""Scores, masked scores and weights in float32, and the mask."""
SCORES_AT_ONCE = (512 << 20) // _BYTES_PER_SCORE


class AttentionOperation(Operation[Attention]):
    functions = ("aten::scaled_dot_product_attention",)
    ops = ("sdpa", "sdpa_backward")
    guards = GUARDS
    may_refuse = True

    def __init__(self, function: str, device_type: str) -> None:
        super().__init__(function, device_type)
        self._choose = private.attention_chooser(device_type)
        self.switches = private.attention_switches()

    def make(self, values: Sequence[Any]) -> Attention:
        return Attention(*values)

    def key(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, dropout: Any = 0.0,
        causal: Any = False, scale: Any = None, enable_gqa: Any = False,
    ) -> Hashable:  # fmt: skip
        if not type(query) is type(key) is type(value) is Tensor:
            return None
        if mask is not None:
            if type(mask) is not Tensor:
                return None
            mask = kernels.describe_mask(mask)
        # torch takes no 0 or 1 for a bool, and a lane does not pass its parser.
        if not type(causal) is type(enable_gqa) is bool:
            return None
        return (
            query.shape, key.shape, value.shape, query.stride(), key.stride(), value.stride(),
            query.dtype, key.dtype, value.dtype, query.get_device(),
            (query.data_ptr() | key.data_ptr() | value.data_ptr()) % ALIGNMENT,
            mask, dropout, causal, scale, enable_gqa,
            is_grad_enabled() and (query.requires_grad, key.requires_grad, value.requires_grad),
        )  # fmt: skip

    def is_valid(self, args: Attention) -> bool:
        query, key, value, mask = args[:4]
        if not super().is_valid(args) or min(query.dim(), key.dim(), value.dim()) < (3 if args.gqa else 2):
            return False
        if args.gqa and any(each.shape[-3] == 0 or query.shape[-3] % each.shape[-3] for each in (key, value)):
            return False
        try:
            scores = list(args.scores_shape)
            mask_fits = mask is None or kernels.broadcast(mask.shape, scores) == scores
        except ValueError:
            return False
        return (
            mask_fits
            and query.is_floating_point()
            and query.dtype == key.dtype == value.dtype
            and (mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype))
            and query.shape[-1] == key.shape[-1]
            and key.shape[-2] == value.shape[-2]
            and 0 <= args.dropout <= 1
            and not (args.causal and mask is not None and self.taken(args) == "math")
        )

    def taken(self, args: Attention) -> str:
        if args.mask is not None and args.mask.dim() < 2:  # torch's own choice stumbles over such a mask.
            args = args._replace(mask=args.mask.reshape(1, -1))
        return str(self.apply(self._choose, args))

    def accepts(self, route: str, args: Attention) -> bool:
        if route in FUSED_ATTENTION:
            return self._suits_fused(route, args)
        return route in _UNFUSED or super().accepts(route, args)

    def _suits_fused(self, route: str, args: Attention) -> bool:
        """The limits that hold on every card; torch's own checks also look at flags that an app may have set."""
        query, key, value, mask = args[:4]
        if not all(each.dim() == 4 and each.numel() and each.shape[0] == query.shape[0] for each in args[:3]):
            return False
        if not args.gqa and not query.shape[1] == key.shape[1] == value.shape[1]:
            return False
        if args.causal and mask is not None:
            return False
        head, same_heads = query.shape[-1], query.shape[-1] == value.shape[-1]
        learns_mask = mask is not None and needs_grad([mask])
        if self.device_type == "cpu":
            available = private.exists("aten::_scaled_dot_product_flash_attention_for_cpu")
            return route == "flash" and available and same_heads and not args.dropout and not learns_mask
        if route == "efficient":
            return query.dtype != torch.float64
        if query.dtype not in HALF_TYPES or not same_heads or learns_mask:
            return False
        if route == "flash":
            square = not args.causal or query.shape[-2] == key.shape[-2]
            return mask is None and square and head <= (192 if needs_grad(args) else 256)
        return head <= 128 and key.shape[-2] > 1 and query.shape[-2] > 1 and not args.dropout

    def offers(self, route: str, args: Attention) -> bool:
        if route in FUSED_ATTENTION and self.device_type != "cpu":
            offered = private.gpu_offers_attention(route, *args[:6], args.gqa)
            if offered is not None:
                return offered
            if (
                route == "cudnn"
                or self.taken(args) == "math"
                or (route, self.taken(args)) == ("flash", "efficient")
            ):
                return False
        return super().offers(route, args)

    def run(self, route: str, args: Attention, taken: str) -> Any:
        if self.is_stock(route, args, taken):
            return self.stock(args)
        if route in _UNFUSED:
            return self.run_within(SCORES_AT_ONCE * _BYTES_PER_SCORE, route, args, taken)
        output = (
            kernels.on_fused_backend(route, args)
            if route in FUSED_ATTENTION
            else super().run(route, args, taken)
        )
        return _laid_out(output, _memory_order(taken, args.query))

    def _runner(self, route: str, like: Attention, taken: str) -> kernels.RunAttention:
        run = _straight_to(route, like, taken)
        return super()._runner(route, like, taken) if run is None else lambda args: run(*args[:4])

    def on_operands(self, like: Attention, route: str | None, kernel: private.Kernel) -> OnOperands:
        """`kernel`, which is torch's own or runs on `route`, in the fewest steps for calls like this one."""
        taken = self.taken(like)
        if kernel is not self.original:
            run = _straight_to(str(route), like, taken)
        elif needs_grad(like[:4]):
            run = None  # Checkpointing compares what a call saves with what it saves when repeated.
        elif like.mask is None or (like.mask.dtype == torch.bool and taken != "cudnn"):
            run = _straight_to(taken, like, taken)  # torch itself would hand the backend the same values.
        else:
            run = None
        dropout, causal, scale, gqa = like[4:]
        return run or (lambda *operands: kernel(*operands, dropout, causal, scale=scale, enable_gqa=gqa))

    def is_switched_on(self, route: str) -> bool:
        return private.get_flag(f"sdpa.{route if route in FUSED_ATTENTION else 'math'}")

    def is_stock(self, route: str, args: Attention, taken: str) -> bool:
        return route == taken and (route != "math" or math.prod(args.scores_shape) <= SCORES_AT_ONCE)

    def run_within(self, budget: int, route: str, args: Attention, taken: str) -> Any:
        if route not in _UNFUSED:
            return None
        output = kernels.in_chunks(args, _UNFUSED[route], budget // _BYTES_PER_SCORE)
        return _laid_out(output, _memory_order(taken, args.query))


def _straight_to(route: str, like: Attention, taken: str) -> OnOperands | None:
    run = kernels.prepared_for(route, like) if route in FUSED_ATTENTION else None
    if run is None or route == taken:
        return run
    order = _memory_order(taken, like.query)
    # cuDNN's layout, and that of a broadcast query, differ between versions of torch.
    if (
        order == HEADS_INSIDE == _memory_order(route, like.query)
        and route != "cudnn"
        and all(like.query.stride())
    ):
        return run
    return lambda *operands: _laid_out(run(*operands), order)


def _memory_order(backend: str, query: Tensor) -> tuple[int, ...] | None:
    """The axes of the backend's result, outermost first. None if it is contiguous."""
    if backend not in FUSED_ATTENTION or query.dim() != 4:
        return None
    return HEADS_INSIDE if backend == "efficient" else kernels.memory_order(query)


def _laid_out(output: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """As torch's own choice would have laid it out, since apps call `view` on the result."""
    if order is None:
        return output.contiguous()
    stored = output.permute(order)
    return output if stored.is_contiguous() else stored.contiguous().movedim((0, 1, 2, 3), order)
