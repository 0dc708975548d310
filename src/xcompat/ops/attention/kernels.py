"""Attention on a chosen backend, whatever the process-wide flags say, and in chunks of bounded memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xcompat.ops import private
from xcompat.ops.attention.quirks import ALIGNMENT, FUSED
from xcompat.ops.attention.realign import fresh_copy
from xcompat.ops.operation import needs_grad, spans

HEADS_INSIDE = (0, 2, 1, 3)
"""The memory order of a projection that was split into heads."""
_BATCH_AND_HEADS = 2
_HEADS, _ROWS = -3, -2


class Attention(NamedTuple):
    """The arguments of aten::scaled_dot_product_attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    dropout: float = 0.0
    causal: bool = False
    scale: float | None = None
    gqa: bool = False

    @property
    def scaling(self) -> float:
        return 1 / math.sqrt(max(self.query.shape[-1], 1)) if self.scale is None else self.scale

    @property
    def scores_shape(self) -> tuple[int, ...]:
        query, key = self.query.shape, self.key.shape
        if query[:-2] == key[:-2] == self.value.shape[:-2]:
            return *query[:-1], key[-2]
        shapes = [(*each.shape[:-3], 1) if self.gqa else each.shape[:-2] for each in (self.key, self.value)]
        return *broadcast(query[:-2], *shapes), query[-2], key[-2]


RunAttention = Callable[[Attention], Tensor]
OnOperands = Callable[[Tensor, Tensor, Tensor, Any], Tensor]
"""Takes the query, key, value and mask of a call whose other arguments it knows."""


def broadcast(*shapes: Any) -> list[int]:
    """torch.broadcast_shapes would import sympy, which takes half a second."""
    rank = max(map(len, shapes))
    columns = zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True)
    result = []
    for sizes in columns:
        stretched = [size for size in sizes if size != 1]
        if any(size != stretched[0] for size in stretched):
            raise ValueError("the shapes do not broadcast")
        result.append(stretched[0] if stretched else 1)
    return result


def starts_misaligned(tensor: Tensor) -> bool:
    start = (
        tensor.data_ptr() if private.has_memory(tensor) else tensor.storage_offset() * tensor.element_size()
    )
    return bool(start % ALIGNMENT != 0)


def describe_mask(mask: Tensor) -> tuple[object, ...]:
    """All that a guard may look at."""
    return mask.shape, mask.stride(), mask.dtype, mask.data_ptr() % ALIGNMENT, mask.requires_grad


def is_misaligned(tensor: Tensor) -> bool:
    size, (*outer, inner) = tensor.element_size(), tensor.stride()
    if tensor.shape[-1] * size % ALIGNMENT:  # Such a head is padded, and so copied, anyway.
        return False
    return inner != 1 or starts_misaligned(tensor) or any(stride * size % ALIGNMENT for stride in outer)


def compact(tensor: Tensor) -> Tensor:
    """Undo `expand`, so that a copy stays as small as the original."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1 and not tensor.requires_grad:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == dtype:
        return mask
    mask = compact(mask)
    if mask.dtype == torch.bool:
        return torch.where(mask, 0.0, torch.full((), -math.inf, dtype=dtype, device=mask.device))
    if torch.finfo(dtype).bits < torch.finfo(mask.dtype).bits:
        # Softmax ignores a shift of a whole row, and near zero the narrow type loses least.
        mask = mask - mask.detach().amax(-1, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
    return mask.to(dtype)


def _aligned(mask: Tensor, dtype: torch.dtype, keys: int) -> Tensor:
    mask = compact(additive(mask, dtype))
    mask = mask[(None,) * (4 - mask.dim())]
    if mask.shape[-1] != keys or mask.stride(-1) != 1 or keys % ALIGNMENT or is_misaligned(mask):
        padded = F.pad(mask.expand(*mask.shape[:-1], keys), (0, ALIGNMENT - keys % ALIGNMENT))
        mask = padded.contiguous()[..., :keys]
    return mask


def aligned_mask(call: Attention) -> Tensor | None:
    """The mask as fused kernels read it best: additive, 4D, and with whole, aligned rows."""
    if call.mask is None:
        return None
    mask = _aligned(call.mask, call.query.dtype, call.key.shape[-2])
    return mask.expand(*mask.shape[:_BATCH_AND_HEADS], call.query.shape[-2], call.key.shape[-2])


def without_groups(call: Attention) -> Attention:
    if not call.gqa:
        return call
    heads = call.query.shape[_HEADS]
    key, value = (
        each if each.shape[_HEADS] == heads else each.repeat_interleave(heads // each.shape[_HEADS], _HEADS)
        for each in (call.key, call.value)
    )
    return call._replace(key=key, value=value, gqa=False)


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The axes, outermost first, of a view with its heads inside its length. Fused results follow the query."""
    if tensor.dim() != 4 or not 0 < tensor.stride(1) < tensor.stride(2):
        return None
    return (2, 0, 1, 3) if 0 < tensor.stride(0) < tensor.stride(2) else HEADS_INSIDE


def result_order(backend: str, query: Tensor) -> tuple[int, ...] | None:
    """The axes of the backend's result, outermost first. None if it is contiguous."""
    if backend not in FUSED:
        return None
    if query.dim() == 3:  # From 2.14, torch gives such a call a batch of one.
        return (1, 0, 2) if result_order(backend, query[None]) else None
    return HEADS_INSIDE if backend == "efficient" else memory_order(query)


def realigned(tensor: Tensor) -> Tensor:
    if not is_misaligned(tensor):
        return tensor
    order = memory_order(tensor)
    return (
        fresh_copy(tensor)
        if order is None
        else fresh_copy(tensor.permute(order)).movedim((0, 1, 2, 3), order)
    )


def _padded_head(tensor: Tensor) -> Tensor:
    if spare := -tensor.shape[-1] % 8:
        tensor = F.pad(tensor, (0, spare))
    return realigned(tensor)


def _fused_kernel(backend: str, like: Attention, scale: float | None) -> OnOperands:
    """For calls of this shape, with operands that the backend can read as they are."""
    dropout, causal = like.dropout, like.causal
    if like.query.device.type == "cpu":
        kernel = private.attention_kernel("flash_attention_for_cpu")
        return lambda q, k, v, mask: kernel(q, k, v, dropout, causal, attn_mask=mask, scale=scale)[0]
    kernel, learns = private.attention_kernel(f"{backend}_attention"), needs_grad(like[:4])
    if scale is not None:
        kernel = functools.partial(kernel, scale=scale)
    if backend == "flash":
        return lambda q, k, v, _: kernel(q, k, v, dropout, causal)[0]
    return lambda q, k, v, mask: kernel(q, k, v, mask, learns, dropout, causal)[0]


def _mask_maker(backend: str, like: Attention) -> Callable[[Tensor, Tensor], Tensor]:
    """Takes the query and the mask of a call with this one's metadata, and gives the mask for the backend."""
    assert like.mask is not None
    mask, (queries, keys) = like.mask, (like.query.shape[-2], like.key.shape[-2])
    sizes = *[1] * (4 - mask.dim()), *mask.shape
    shape = *(like.query.shape[:2] if backend == "efficient" else (-1, -1)), queries, keys
    if mask.dtype != torch.bool or 0 in mask.stride():
        return lambda query, given: _aligned(given, query.dtype, keys).expand(shape)
    rows = *sizes[:-1], keys + -keys % ALIGNMENT
    return lambda query, given: (
        query.new_full(rows, -math.inf).narrow(-1, 0, keys).masked_fill_(given, 0).expand(shape)
    )


def _with_any_mask(backend: str, like: Attention, scale: float | None) -> OnOperands:
    kernel = _fused_kernel(backend, like, scale)
    if like.mask is None:
        return kernel
    make_mask = _mask_maker(backend, like)
    return lambda q, k, v, mask: kernel(q, k, v, make_mask(q, mask))


def prepared_for(backend: str, like: Attention) -> OnOperands | None:
    """`on_fused_backend` for calls with this one's metadata, in fewer steps. None if they need rewriting."""
    if (
        like.query.dim() != 4
        or like.gqa
        or any(each.shape[:-2] != like.query.shape[:-2] for each in like[1:3])
    ):
        return None
    if any(each.shape[-1] % 8 or not each.numel() or is_misaligned(each) for each in like[:3]):
        return None
    return _with_any_mask(backend, like, like.scale)


def on_fused_backend(backend: str, call: Attention) -> Tensor:
    """For 4D operands with the same batch size."""
    call = without_groups(call)
    query, key, value = map(_padded_head, call[:3])
    output = _with_any_mask(backend, call, call.scaling)(query, key, value, call.mask)
    return output[..., : call.value.shape[-1]] if output.shape[-1] != call.value.shape[-1] else output


def narrowed(call: Attention, axis: int, start: int, size: int) -> Attention:
    """The call for a range of one dimension of the scores, counted from the end. Not for the keys."""

    def cut(tensor: Any) -> Any:
        whole = tensor is None or tensor.dim() < -axis or tensor.shape[axis] == 1
        return tensor if whole else tensor.narrow(axis, start, size)

    if axis == _ROWS:
        return call._replace(query=cut(call.query), mask=cut(call.mask))
    return Attention(*map(cut, call[:4]), *call[4:])  # type: ignore[call-arg]


def in_batches(call: Attention, axis: int, limit: int, run: RunAttention) -> Tensor:
    shape = call.scores_shape
    length = shape[axis] if len(shape) >= -axis else 1
    if length <= limit:
        return run(call)
    call = without_groups(call) if axis == _HEADS else call
    return torch.cat([run(narrowed(call, axis, *span)) for span in spans(length, limit)], axis)


def _with_causal_mask(call: Attention, first_row: int) -> Attention:
    rows, keys = call.scores_shape[-2:]
    visible = torch.ones(rows, keys, dtype=torch.bool, device=call.query.device).tril(first_row)
    if call.mask is None or call.mask.dtype == torch.bool:
        return call._replace(mask=visible if call.mask is None else visible & call.mask, causal=False)
    return call._replace(mask=torch.where(visible, call.mask, -math.inf), causal=False)


def _weights(call: Attention) -> tuple[Tensor, Tensor | None]:
    """In at least float32, and which rows see no key at all."""
    wide = torch.promote_types(call.query.dtype, torch.float32)
    scores = (call.query.to(wide) * call.scaling) @ call.key.to(wide).transpose(-1, -2)
    blind = None
    if call.mask is not None:
        mask = additive(call.mask, wide)
        blind = mask.isneginf().all(-1, keepdim=True)
        scores = scores + mask.masked_fill(blind, 0)
    return scores.softmax(-1), blind


def plain(call: Attention) -> Tensor:
    """The textbook formula. A row with no visible key gives zeros."""
    weights, blind = _weights(call)
    output = (F.dropout(weights, call.dropout) if call.dropout else weights) @ call.value.to(weights.dtype)
    return (output if blind is None else output.masked_fill(blind, 0)).to(call.query.dtype)


def gradients(call: Attention, gradient: Tensor, scores: int) -> list[Tensor]:
    """Of the query, key and value of a 4D call, without autograd, from about `scores` scores at a time."""
    whole, wide = without_groups(call), torch.promote_types(call.query.dtype, torch.float32)
    whole = whole._replace(key=whole.key.to(wide), value=whole.value.to(wide))
    of_queries, of_key, of_value = [], torch.zeros_like(whole.key), torch.zeros_like(whole.value)
    shape = whole.scores_shape
    for span in spans(shape[_ROWS], max(scores * shape[_ROWS] // math.prod(shape), 1)):
        part = narrowed(whole, _ROWS, *span)
        weights, blind = _weights(_with_causal_mask(part, span[0]) if part.causal else part)
        incoming = gradient.narrow(_ROWS, *span).to(wide)
        incoming = incoming if blind is None else incoming.masked_fill(blind, 0)
        of_value += weights.mT @ incoming
        of_scores = (incoming @ whole.value.mT).mul_(weights)
        of_scores.addcmul_(weights, of_scores.sum(-1, keepdim=True), value=-1).mul_(call.scaling)
        of_queries.append(of_scores @ whole.key)
        of_key += of_scores.mT @ part.query.to(wide)
    shared = (
        each.unflatten(1, (like.shape[1], -1)).sum(2)
        for each, like in ((of_key, call.key), (of_value, call.value))
    )
    return [torch.cat(of_queries, _ROWS), *shared]


def on_math_backend(call: Attention) -> Tensor:
    mask = call.mask
    if mask is not None and mask.dtype == torch.bool:
        mask = additive(mask, call.query.dtype)
    kernel = private.attention_kernel("attention_math")
    output: Tensor = kernel(*call[:3], mask, call.dropout, call.causal, scale=call.scale)[0]
    return output


class _Recomputed(torch.autograd.Function):
    """Keeps a chunk's operands for the backward pass instead of its scores."""

    @staticmethod
    def forward(context: Any, run: Callable[..., Tensor], *operands: Tensor | None) -> Tensor:
        context.run = run
        context.save_for_backward(*operands)
        return run(*operands)

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> Any:
        wanted, higher_order = context.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad(), private.no_autocast():
            # Fresh views keep the gradients apart where one tensor is query, key and value at once.
            operands = [None if each is None else each.view_as(each) for each in context.saved_tensors]
            sources: Any = [each for each, needed in zip(operands, wanted, strict=True) if needed]
            found = iter(
                torch.autograd.grad(context.run(*operands), sources, gradient, create_graph=higher_order)
            )
        return None, *(next(found) if needed else None for needed in wanted)


recomputed: Callable[..., Tensor] = _Recomputed.apply


def in_chunks(call: Attention, run: RunAttention, scores: int) -> Tensor:
    """Run on at most about `scores` scores at a time: whole heads first, then rows of queries."""
    call = without_groups(call)
    if math.prod(call.scores_shape) <= scores:
        return run(_with_causal_mask(call, 0) if call.causal else call)
    recompute = needs_grad(call) and not call.dropout

    def chunk(part: Attention, first_row: int) -> Tensor:
        def compute(*operands: Any) -> Tensor:
            whole = Attention(*operands, *part[4:])  # type: ignore[call-arg]
            return run(_with_causal_mask(whole, first_row) if whole.causal else whole)

        return recomputed(compute, *part[:4]) if recompute else compute(*part[:4])

    def split(part: Attention) -> Tensor:
        shape = part.scores_shape
        axis = next((axis for axis in range(-len(shape), -1) if shape[axis] > 1), None)
        if axis is None or math.prod(shape) <= scores:
            return chunk(part, 0)
        step = max(scores * shape[axis] // math.prod(shape), 1)
        if axis != _ROWS:
            return in_batches(part, axis, step, split)
        return torch.cat(
            [chunk(narrowed(part, axis, *span), span[0]) for span in spans(shape[axis], step)], axis
        )

    return split(call)
