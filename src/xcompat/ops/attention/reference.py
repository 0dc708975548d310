"""Attention by its definition."""

import math

import torch
from torch import Tensor

from xcompat.ops.attention.kernels import Attention, without_groups


def _attention(call: Attention) -> Tensor:
    call = without_groups(call)
    scores = call.query @ call.key.transpose(-1, -2) * call.scaling
    if call.causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    if call.mask is not None:
        scores = (
            scores.masked_fill(~call.mask, -math.inf) if call.mask.dtype == torch.bool else scores + call.mask
        )
    if not scores.numel():
        return scores @ call.value
    weights = (scores - scores.detach().amax(-1, keepdim=True).nan_to_num(0, 0, 0)).exp()
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-30) @ call.value


REFERENCES = {"aten::scaled_dot_product_attention": _attention}
