"""The Triton kernel as torch's tools must see it: an op of its own, whose gradients come from chunks."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from xcompat.ops import private
from xcompat.ops.attention import kernels
from xcompat.ops.attention.kernels import Attention, RunAttention
from xcompat.ops.attention.triton_kernel import attend, result_for
from xcompat.ops.operation import needs_grad


def _from_schema(run: Any) -> private.Kernel:
    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Any, *options: Any) -> Any:
        causal, scale, gqa, heads_inside = options
        return run(Attention(query, key, value, mask, 0.0, causal, scale, gqa), heads_inside)

    return kernel


@functools.cache
def _library() -> Any:
    """Stays defined after undo(), since compiled code may still call it."""
    library = torch.library.Library("xcompat", "FRAGMENT")
    library.define(
        "triton_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, "
        "bool causal, float? scale, bool gqa, bool heads_inside) -> Tensor"
    )
    library.impl("triton_attention", _from_schema(attend), "CompositeExplicitAutograd")
    library.impl("triton_attention", _from_schema(result_for), "Meta")
    return library


def on_triton(call: Attention, heads_inside: bool, in_chunks: RunAttention) -> Tensor:
    if private.has_tangents():
        return in_chunks(call)
    if needs_grad(call[:4]):

        def run(*operands: Any) -> Tensor:  # Only its second run, in the backward pass, needs gradients.
            part = Attention(*operands, *call[4:])  # type: ignore[call-arg]
            return in_chunks(part) if needs_grad(operands) else on_triton(part, heads_inside, in_chunks)

        return kernels.recomputed(run, *call[:4])
    if private.has_memory(call.query) and not private.dispatch_modes():
        return attend(call, heads_inside)
    _library()
    output: Tensor = torch.ops.xcompat.triton_attention(*call[:4], *call[5:], heads_inside)
    return output
