"""Valid attention calls that fused kernels get wrong, and the smallest rewrite for each."""

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from xcompat.ops.attention import kernels
from xcompat.ops.attention.kernels import (
    Attention,
    RunAttention,
    is_misaligned,
    realigned,
    starts_misaligned,
)
from xcompat.ops.attention.realign import fresh_copy
from xcompat.ops.operation import GRID_LIMIT, INDEX_LIMIT, Guard, needs_grad, spans


def _realign_operands(call: Attention, run: RunAttention) -> Tensor:
    return run(
        call._replace(query=realigned(call.query), key=realigned(call.key), value=realigned(call.value))
    )


@unserializable_hook  # type: ignore[untyped-decorator]
def _realigned_gradient(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else realigned(gradient)


def _realign_gradient(call: Attention, run: RunAttention) -> Tensor:
    output = run(call)
    if output.requires_grad:
        output.register_hook(_realigned_gradient)
    return output


def _has_wider_mask(call: Attention) -> bool:
    return call.mask is not None and call.mask.dtype not in (torch.bool, call.query.dtype)


def _has_boolean_mask(call: Attention) -> bool:
    return call.mask is not None and call.mask.dtype == torch.bool


def _with_additive_mask(call: Attention, run: RunAttention) -> Tensor:
    assert call.mask is not None
    mask = kernels.additive(call.mask, call.query.dtype)
    return run(call._replace(mask=mask.expand(call.mask.shape)))


def _has_awkward_mask(call: Attention) -> bool:
    mask = call.mask
    if mask is None:
        return False
    if mask.dim() == 0 or mask.shape[-1] != call.key.shape[-2] or mask.stride(-1) != 1:
        return True
    return mask.dtype != torch.bool and starts_misaligned(mask)


def _with_aligned_mask(call: Attention, run: RunAttention) -> Tensor:
    mask = kernels.aligned_mask(call)
    assert mask is not None
    return run(call._replace(mask=mask[(0,) * (mask.dim() - len(call.scores_shape))]))


def _with_two_mask_dimensions(call: Attention, run: RunAttention) -> Tensor:
    assert call.mask is not None
    return run(call._replace(mask=call.mask.reshape(1, -1)))


def _with_positive_scale(call: Attention, run: RunAttention) -> Tensor:
    """Kernels scale the minus infinity of hidden keys too. Changing a sign rounds nothing."""
    return run(call._replace(query=call.query * (-1 if call.scaling else 0), scale=-call.scaling or 1.0))


def _passes_grid_limit(call: Attention) -> bool:
    return any(size > GRID_LIMIT for size in call.query.shape[:-2])


def _in_launchable_batches(call: Attention, run: RunAttention) -> Tensor:
    limit = (GRID_LIMIT + 1) // 2  # A power of two keeps every piece as aligned as the whole.
    return kernels.in_batches(call, -4, limit, lambda part: kernels.in_batches(part, -3, limit, run))


def _reach(mask: Tensor) -> int:
    """torch makes a whole additive mask of a boolean one."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(mask.shape, mask.stride(), strict=True))
    return mask.numel() if mask.dtype == torch.bool else span


def _has_huge_mask(call: Attention) -> bool:
    mask = call.mask
    return (
        mask is not None
        and mask.dim() > 1
        and mask.shape[-2] > 1
        and not call.causal
        and _reach(mask) > INDEX_LIMIT
    )


def _in_rows(call: Attention, run: RunAttention) -> Tensor:
    assert call.mask is not None
    rows = call.mask.shape[-2]
    pieces = spans(rows, max(rows * (INDEX_LIMIT // 4) // call.mask.numel(), 1))
    outputs = [
        run(call._replace(query=call.query.narrow(-2, *span), mask=call.mask.narrow(-2, *span).contiguous()))
        for span in pieces
    ]
    return torch.cat(outputs, -2)


def _pads_keys_in_backward(call: Attention) -> bool:
    return call.key.shape[-2] % 128 == 64 and needs_grad(call)


def _learns_only_the_mask(call: Attention) -> bool:
    return needs_grad([call.mask]) and not needs_grad(call[:3])


def _with_learned_query(call: Attention, run: RunAttention) -> Tensor:
    """torch keeps what the backward pass needs only if the query, key or value asks for a gradient."""
    assert call.mask is not None
    return run(call._replace(query=call.query + call.mask.flatten()[:0].sum().to(call.query.dtype)))


def _has_strided_value(call: Attention) -> bool:
    return call.value.stride() != call.key.stride() and not call.value.is_contiguous()


def _broadcasts_keys(call: Attention) -> bool:
    if call.mask is None or 1 not in (call.query.shape[-2] % 32, call.key.shape[-2] % 32):
        return False
    return 0 in (*call.key.stride(), *call.value.stride())


def _with_contiguous_keys(call: Attention, run: RunAttention) -> Tensor:
    return run(call._replace(key=fresh_copy(call.key), value=fresh_copy(call.value)))


GUARDS = (
    Guard("attention-empty", lambda call: any(each.numel() == 0 for each in call[:3])),
    Guard("attention-large-head", lambda call: call.query.shape[-1] > 256),
    Guard("attention-padded-keys", _pads_keys_in_backward),
    Guard(
        "attention-mask-rank",
        lambda call: call.mask is not None and call.mask.dim() < 2,
        _with_two_mask_dimensions,
    ),
    Guard("attention-scale", lambda call: call.scale is not None and call.scale <= 0, _with_positive_scale),
    Guard("attention-grid-limit", _passes_grid_limit, _in_launchable_batches),
    Guard("attention-mask-limit", _has_huge_mask, _in_rows),
    Guard("attention-strided-value", _has_strided_value, _with_contiguous_keys),
    Guard("attention-broadcast-keys", _broadcasts_keys, _with_contiguous_keys),
    Guard("attention-learned-mask", _learns_only_the_mask, _with_learned_query),
    Guard("attention-alignment", lambda call: any(map(is_misaligned, call[:3])), _realign_operands),
    Guard("attention-mask-dtype", _has_wider_mask, _with_additive_mask),
    Guard("attention-mask-layout", _has_awkward_mask, _with_aligned_mask),
    Guard("attention-masked-rows", _has_boolean_mask, _with_additive_mask),
    Guard("attention-gradient-alignment", needs_grad, _realign_gradient),
)
