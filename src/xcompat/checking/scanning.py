"""Find NaN and infinity in whole tensors, on their own device and in little memory."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from xcompat.ops.route import tensors_in

Taint = Literal["", "-inf", "inf", "nan"]
_SCANNED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_AT_ONCE = 1 << 24


def _real(value: Any) -> Iterator[Tensor]:
    for each in tensors_in(value):
        real = torch.view_as_real(each.detach().resolve_conj()) if each.is_complex() else each
        if real.dtype in _SCANNED and real.numel():
            yield real


def taint(value: Any) -> Taint:
    """The worst that any of these tensors holds. Call it without gradients."""
    worst: Taint = ""
    for tensor in _real(value):
        if tensor.is_cuda and math.isfinite(
            tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).item()
        ):
            continue
        highest = tensor.amax().item()
        if math.isnan(highest):
            return "nan"
        if highest == math.inf:
            worst = "inf"
        elif not worst and tensor.amin().item() == -math.inf:
            worst = "-inf"
    return worst


def first_spot(tensor: Tensor) -> tuple[int, ...] | None:
    """The index of a value that is not finite."""
    if not tensor.dim():
        return None if tensor.isfinite() else ()
    step = max(_AT_ONCE * len(tensor) // max(tensor.numel(), 1), 1)
    for start in range(0, len(tensor), step):
        block = tensor[start : start + step]
        if not taint(block):
            continue
        row = 0 if step == 1 else int(block.isfinite().reshape(len(block), -1).all(1).cpu().int().argmin())
        return start + row, *(first_spot(block[row]) or ())
    return None
