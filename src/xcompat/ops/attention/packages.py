"""The attention packages that apps use in place of torch's, and their calls as calls of torch's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def _on_torch(
    operands: tuple[Tensor, ...], heads_inside: bool, mask: Any, dropout: float, causal: bool, scale: Any
) -> Tensor:
    query, key, value = (each.transpose(1, 2) if heads_inside else each for each in operands)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    output = F.scaled_dot_product_attention(query, key, value, mask, dropout, bool(causal), scale=scale)
    return (output.transpose(1, 2) if heads_inside else output).contiguous()


def _sage(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False,
    sm_scale: float | None = None, *, attn_mask: Tensor | None = None, return_lse: bool = False, **tuning: Any,
) -> Tensor | None:  # fmt: skip
    if return_lse:
        return None
    return _on_torch((q, k, v), tensor_layout == "NHD", attn_mask, 0.0, is_causal, sm_scale)


def _flash(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False, return_attn_probs: bool = False,
) -> Tensor | None:  # fmt: skip
    if max(window_size) >= 0 or softcap or alibi_slopes is not None or return_attn_probs:
        return None
    mask, queries, keys = None, q.shape[1], k.shape[1]
    if causal and queries != keys:  # Its diagonal ends in the last corner; torch's starts in the first.
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    return _on_torch((q, k, v), True, mask, dropout_p, causal and mask is None, softmax_scale)


def _xformers(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Any = None, p: float = 0.0,
    scale: float | None = None, *, op: object = None, output_dtype: torch.dtype | None = None,
) -> Tensor | None:  # fmt: skip
    causal = type(attn_bias).__name__ == "LowerTriangularMask"
    mask, operands = None if causal else attn_bias, (query, key, value)
    if query.dim() > 4 or not (mask is None or type(mask) in (Tensor, torch.nn.Parameter)):
        return None
    if query.dim() == 4:
        output = _on_torch(operands, True, mask, p, causal, scale)
    else:
        mask = None if mask is None else mask.unsqueeze(-3)
        output = _on_torch(tuple(each[:, None] for each in operands), False, mask, p, causal, scale)[:, 0]
    return output.to(output_dtype or output.dtype)


class Package(NamedTuple):
    words: str
    function: str
    on_torch: Callable[..., Tensor | None]
    """Takes the function's arguments. None for a call that torch's attention cannot express."""
    heads_inside: bool = True
    """Whether its operands are (batch, length, heads, head size) unless a call says otherwise."""
    tolerance: float = 0.0
    """What it may lose by design, beyond the dtype's rounding."""


PACKAGES = {
    "sageattention": Package("SageAttention", "sageattn", _sage, heads_inside=False, tolerance=0.15),
    "flash_attn": Package("flash-attn", "flash_attn_func", _flash),
    "xformers.ops": Package("xformers", "memory_efficient_attention", _xformers),
}
"""By the module that apps take the function from."""
