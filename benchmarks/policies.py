"""Each policy as a context: the apps' static ones, and xcompat."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import xcompat

_FLASH, _EFFICIENT, _MATH = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
_SCORES_IN_A_SLICE = 1 << 28


@contextlib.contextmanager
def _cudnn_flag(name: str, value: bool) -> Iterator[None]:
    before = getattr(torch.backends.cudnn, name)
    setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, name, before)


@contextlib.contextmanager
def _without_cudnn(*attention: SDPBackend) -> Iterator[None]:
    with _cudnn_flag("enabled", False), sdpa_kernel(list(attention)):
        yield


def _comfy_priority() -> contextlib.AbstractContextManager[Any]:
    """ComfyUI on NVIDIA: flash first, set around each call that is large enough."""
    original = F.scaled_dot_product_attention

    def attention(query: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor:
        if query.numel() < 1 << 17:
            return original(query, *rest, **options)
        with sdpa_kernel([_FLASH, SDPBackend.CUDNN_ATTENTION, _EFFICIENT, _MATH], set_priority=True):
            return original(query, *rest, **options)

    return mock.patch.object(F, "scaled_dot_product_attention", attention)


def _attention_in_slices(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any = None, **_: Any
) -> torch.Tensor:
    output = torch.empty_like(query)
    step = max(1, _SCORES_IN_A_SLICE // (query.shape[0] * query.shape[1] * key.shape[2]))
    for first in range(0, query.shape[2], step):
        rows = slice(first, first + step)
        scores = (query[:, :, rows] * query.shape[-1] ** -0.5) @ key.mT
        if attn_mask is not None:
            scores.masked_fill_(~attn_mask[:, :, rows], -math.inf)
        output[:, :, rows] = scores.softmax(-1) @ value
        del scores
    return output


@contextlib.contextmanager
def _sliced() -> Iterator[None]:
    """The apps on ZLUDA and older Radeons: no cuDNN, and slices of attention in half precision."""
    with (
        _cudnn_flag("enabled", False),
        mock.patch.object(F, "scaled_dot_product_attention", _attention_in_slices),
    ):
        yield


@contextlib.contextmanager
def _configured(**options: Any) -> Iterator[None]:
    applied = xcompat.configure(strict=True, **options)
    try:
        yield
    finally:
        applied.undo()


class _Quantized(torch.Tensor):
    """ComfyUI's quantised and GGUF weights are subclasses too."""


@contextlib.contextmanager
def _after_a_subclass() -> Iterator[None]:
    with _configured(tuned=False):
        tensor = torch.ones(1, 1, 1, 8, device="cuda" if torch.cuda.is_available() else "cpu").as_subclass(
            _Quantized
        )
        F.conv2d(tensor, tensor)
        F.scaled_dot_product_attention(tensor, tensor, tensor)
        yield


POLICIES: dict[str, Callable[[], contextlib.AbstractContextManager[Any]]] = {
    "stock": contextlib.nullcontext,
    "cudnn-benchmark": partial(_cudnn_flag, "benchmark", True),
    "comfy-priority": _comfy_priority,
    "cudnn-off": partial(_without_cudnn, _FLASH, _EFFICIENT, _MATH),
    "math-only": partial(_without_cudnn, _MATH),
    "sliced": _sliced,
    "xcompat": partial(_configured, tuned=False),
    "tuned": _configured,
    "chunked": partial(_configured, tuned=False, routes={"sdpa": "chunked"}),
    "after-subclass": _after_a_subclass,
}
