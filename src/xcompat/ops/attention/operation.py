"""scaled_dot_product_attention. It is intercepted above its backends, so `sdpa_kernel` cannot undo a route."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled

from xcompat.ops import part_of, private
from xcompat.ops.attention import ATTENTION, kernels
from xcompat.ops.attention.backward import AttentionBackward
from xcompat.ops.attention.guards import GUARDS
from xcompat.ops.attention.kernels import HEADS_INSIDE, Attention, OnOperands
from xcompat.ops.attention.quirks import ALIGNMENT, FUSED
from xcompat.ops.attention.routes import ROUTES
from xcompat.ops.operation import KernelOf, Operation, needs_grad

_LONGEST_TRITON_HEAD = 512
"""In bytes."""

if TYPE_CHECKING:
    from xcompat.ops.axes import Axes


class AttentionOperation(Operation[Attention]):
    overloads = ATTENTION
    routes = ROUTES
    guards = GUARDS

    def __init__(self, function: str, device_type: str, kernel_of: KernelOf) -> None:
        super().__init__(function, device_type, kernel_of)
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
        # torch takes no 0 or 1 for a bool, and the fast path does not pass its parser.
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

    def enter(self, args: Attention) -> Any:
        return self.apply(torch.nn.functional.scaled_dot_product_attention, args)

    def ranked(self, routes: list[str], args: Attention) -> list[str]:
        if not args.query.is_cuda or any(route in FUSED for route in routes):
            return routes
        # The Triton kernel makes the scores anew for each part of a long head.
        is_long = args.value.shape[-1] * args.value.element_size() > _LONGEST_TRITON_HEAD
        ours = ("chunked", "triton") if is_long else ("triton", "chunked")
        return [*(route for route in ours if route in routes), *routes]

    def axes(self, args: Attention) -> Axes:
        from xcompat.ops.axes import labelled, letters

        heads = letters(len(args.scores_shape) - 2)
        rows = heads + ("." if args.causal else "y")  # A causal mask counts from the first row.
        shared = dict.fromkeys(("key", "value"), f"{heads}..")
        return labelled(
            self.named(args), {"query": f"{rows}.", "attn_mask": f"{rows}.", **shared}, f"{rows}."
        )

    def exact(self, args: Attention) -> Any:
        """The CPU's kernel shares some of a GPU's quirks."""
        return part_of("attention", "reference")[self.function](args)

    def layout(self, like: Attention, taken: str) -> Callable[[Tensor], Tensor]:
        return functools.partial(_laid_out, order=kernels.result_order(taken, like.query))

    def as_fast_path(self, route: str, args: Attention, taken: str) -> Callable[[], object] | None:
        if needs_grad(args) or any(guard.applies(args) for guard in self.guards):
            return None
        kernel = self.original if route == taken else self.prepared(route, args, taken)
        return functools.partial(self.on_operands(args, route, kernel), *args[:4])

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


def _straight_to(route: str, like: Attention, taken: str) -> OnOperands | None:
    run = kernels.prepared_for(route, like) if route in FUSED else None
    if run is None or route == taken:
        return run
    order = kernels.result_order(taken, like.query)
    # cuDNN's layout, and that of a broadcast query, differ between versions of torch.
    if (
        order == HEADS_INSIDE == kernels.result_order(route, like.query)
        and route != "cudnn"
        and all(like.query.stride())
    ):
        return run
    return lambda *operands: _laid_out(run(*operands), order)


def _laid_out(output: Tensor, order: tuple[int, ...] | None) -> Tensor:
    if order is None:
        return output.contiguous()
    stored = output.permute(order)
    if stored.is_contiguous():
        return output
    return private.untracked_view(stored.contiguous().movedim(tuple(range(len(order))), order), output.shape)


OPERATIONS = (AttentionOperation, AttentionBackward)
