"""Attention in one Triton kernel, with a running softmax over blocks of keys."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from xcompat.ops.attention.kernels import Attention, compact
from xcompat.ops.triton_launch import VECTOR, kernel, launch, tiles_on
from xcompat.ops.triton_tiles import attention_tile

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _load(
    rows: tl.tensor, present: tl.tensor | None, first: tl.tensor, BLOCK: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """BLOCK columns of these rows, whose length is SIZE."""
    columns = first + tl.arange(0, BLOCK)[None, :]
    if present is not None:
        block = tl.load(rows[:, None] + columns, present[:, None] & (columns < SIZE), 0.0)
    elif SIZE % BLOCK != 0:
        block = tl.load(rows[:, None] + columns, columns < SIZE, 0.0)
    else:
        block = tl.load(rows[:, None] + columns)
    return block


@triton.jit
def _products(
    query: tl.tensor, query_rows: tl.tensor, key_rows: tl.tensor, present: tl.tensor | None,
    HEAD: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if HEAD <= DEPTH:
        products = tl.dot(
            query, tl.trans(_load(key_rows, present, 0, DEPTH, HEAD)), input_precision=PRECISION
        )
    else:
        products = tl.zeros([query_rows.shape[0], key_rows.shape[0]], tl.float32)
        for first in range(0, HEAD, DEPTH):
            part = _load(query_rows, None, first, DEPTH, HEAD)
            key = _load(key_rows, present, first, DEPTH, HEAD)
            products = tl.dot(part, tl.trans(key), products, input_precision=PRECISION)
    return products


@kernel
def _attend(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, Mask: tl.tensor | None,
    q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    out_batch: tl.int64, out_head: tl.int64, out_row: tl.int64,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    heads: tl.int32, heads_per_key: tl.int32, heads_per_value: tl.int32,
    queries: tl.int32, keys: tl.int32, causal: tl.int32, scale: tl.float32,
    UNIT: tl.constexpr, MASK_UNIT: tl.constexpr,
    HEAD: tl.constexpr, VALUE_HEAD: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    slices: tl.constexpr = (VALUE_HEAD + WIDTH - 1) // WIDTH
    block, row_blocks = tl.program_id(0) // slices, tl.cdiv(queries, ROWS)
    first_column, first_row = tl.program_id(0) % slices * WIDTH, block % row_blocks * ROWS
    batch, head = (block // row_blocks // heads).to(tl.int64), block // row_blocks % heads
    rows = first_row + tl.arange(0, ROWS)
    read_rows = tl.minimum(rows, queries - 1).to(tl.int64)
    query_rows = Q + (batch * q_batch + head.to(tl.int64) * q_head + read_rows * q_row) * UNIT
    K += (batch * k_batch + (head // heads_per_key).to(tl.int64) * k_head) * UNIT
    V += (batch * v_batch + (head // heads_per_value).to(tl.int64) * v_head) * UNIT
    query = _load(query_rows, None, 0, DEPTH, HEAD)
    top = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    output = tl.zeros([ROWS, WIDTH], tl.float32)

    # First the blocks of which every row sees every key.
    unhidden = 0
    if Mask is None:
        unhidden = tl.where(causal != 0, tl.minimum(keys, first_row + 1), keys) // KEYS * KEYS
        for first in range(0, unhidden, KEYS):
            at = (first + tl.arange(0, KEYS)).to(tl.int64) * UNIT
            products = _products(query, query_rows, K + at * k_row, None, HEAD, DEPTH, PRECISION)
            new_top = tl.maximum(top, tl.max(products, 1) * (scale * _LOG2_E))
            weights = tl.exp2(products * (scale * _LOG2_E) - new_top[:, None])
            decay = tl.exp2(top - new_top)
            total, top = total * decay + tl.sum(weights, 1), new_top
            value = _load(V + at * v_row, None, first_column, WIDTH, VALUE_HEAD)
            output = tl.dot(
                weights.to(value.dtype), value, output * decay[:, None], input_precision=PRECISION
            )

    # A mask may hold the lowest float, which would overflow in base 2.
    before: tl.constexpr = _LOG2_E if Mask is None else 1.0
    end = tl.where(causal != 0, tl.minimum(keys, first_row + ROWS), keys)
    for first in tl.range(unhidden, end, KEYS, num_stages=1 if Mask is None else None):
        columns = first + tl.arange(0, KEYS)
        present, at = columns < keys, columns.to(tl.int64) * UNIT
        scores = _products(query, query_rows, K + at * k_row, present, HEAD, DEPTH, PRECISION)
        scores *= scale * before
        visible = columns[None, :] <= tl.where(causal != 0, tl.minimum(rows, keys - 1), keys - 1)[:, None]
        if Mask is not None:
            mask_rows = batch * mask_batch + head.to(tl.int64) * mask_head + read_rows * mask_row
            stored = columns[None, :] < tl.cdiv(keys, MASK_UNIT) * MASK_UNIT
            mask = tl.load(Mask + mask_rows[:, None] * MASK_UNIT + columns[None, :], stored, 0)
            if mask.dtype == tl.uint8:
                visible &= mask != 0
            else:
                scores += mask.to(tl.float32)
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
        weights = tl.exp2((scores - shift[:, None]) * (_LOG2_E / before))
        decay = tl.exp2((top - shift) * (_LOG2_E / before))
        total, top = total * decay + tl.sum(weights, 1), new_top
        value = _load(V + at * v_row, present, first_column, WIDTH, VALUE_HEAD)
        output = tl.dot(weights.to(value.dtype), value, output * decay[:, None], input_precision=PRECISION)

    output /= tl.where(total == 0, 1.0, total)[:, None]
    out_rows = Out + (batch * out_batch + head.to(tl.int64) * out_head + rows.to(tl.int64) * out_row) * UNIT
    written = first_column + tl.arange(0, WIDTH)[None, :]
    inside = (rows < queries)[:, None] & (written < VALUE_HEAD)
    tl.store(out_rows[:, None] + written, output.to(Out.dtype.element_ty), inside)


def _readable(tensor: Tensor) -> Tensor:
    """With rows of whole, aligned vectors."""
    (*outer, inner), unit = tensor.stride(), VECTOR // tensor.element_size()
    spare = -tensor.shape[-1] % unit
    if inner == 1 and not (spare or tensor.data_ptr() % VECTOR or math.gcd(*outer) % unit):
        return tensor
    copy = tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + spare)
    copy[..., : tensor.shape[-1]] = tensor
    return copy


def _four_dimensional(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if tensor.dim() == 4 and tensor.shape[:1] == batch:
        return tensor
    inner = (1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *inner).reshape(-1, *inner)


def _readable_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    mask = compact(mask.view(torch.uint8) if mask.dtype == torch.bool else mask.detach())
    mask = _readable(mask.expand(*mask.shape[:-1], scores[-1]))
    return _four_dimensional(mask.expand(*scores[:-1], -1), scores[:-3])


def _empty(like: Tensor, shape: tuple[int, ...], heads_inside: bool) -> Tensor:
    if heads_inside:
        return like.new_empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
    return like.new_empty(shape)


def result_for(call: Attention, heads_inside: bool) -> Tensor:
    """Unwritten. It is contiguous, or for a 4D call may have its heads inside its length."""
    return _empty(call.query, (*call.scores_shape[:-1], call.value.shape[-1]), heads_inside)


def attend(call: Attention, heads_inside: bool = False) -> Tensor:
    """For a call without dropout or empty operands. It records no gradients."""
    shape, scale, itemsize = call.scores_shape, call.scaling, call.query.element_size()
    batch, (heads, queries, keys), unit = shape[:-3], (1, *shape)[-3:], VECTOR // itemsize
    operands = call.query if scale >= 0 else -call.query, call.key, call.value
    query, key, value = (_readable(_four_dimensional(each, batch)) for each in operands)
    if query.shape[1] != heads:
        query = query.expand(-1, heads, -1, -1)
    count, head, value_head = query.shape[0], query.shape[-1], value.shape[-1]
    output = _empty(query, (count, heads, queries, value_head), heads_inside)
    mask = None if call.mask is None else _readable_mask(call.mask, shape)
    mask_unit = 1 if mask is None else VECTOR // mask.element_size()
    tiles = tiles_on(query.device)
    tile = attention_tile(tiles, itemsize, max(head, value_head), mask is not None)
    launch(
        _attend, count * heads * -(-queries // tile.rows) * -(-value_head // tile.width),
        (query, key, value, output, mask),
        *[stride // unit for each in (query, key, value, output) for stride in each.stride()[:3]],
        *([0, 0, 0] if mask is None else [stride // mask_unit for stride in mask.stride()[:3]]),
        heads, heads // key.shape[1], heads // value.shape[1], queries, keys, int(call.causal), abs(scale),
        unit, mask_unit, head, value_head, tiles.precision, *tile[:4], warps=tile.warps, stages=tile.stages,
    )  # fmt: skip
    if value_head != call.value.shape[-1]:
        unpadded = output[..., : call.value.shape[-1]]
        return result_for(call, heads_inside).copy_(unpadded.view(*shape[:-1], -1))
    return output if len(shape) == 4 else output.view(*shape[:-1], -1)
