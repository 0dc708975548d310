"""Each policy as a context: the apps' static ones, and xcompat."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import xcompat

_FLASH, _EFFICIENT, _MATH = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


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


@contextlib.contextmanager
def _configured(**options: Any) -> Iterator[None]:
    applied = xcompat.configure(strict=True, **options)
    try:
        yield
    finally:
        applied.undo()


POLICIES: dict[str, Callable[[], contextlib.AbstractContextManager[Any]]] = {
    "stock": contextlib.nullcontext,
    "cudnn-benchmark": partial(_cudnn_flag, "benchmark", True),
    "comfy-priority": _comfy_priority,
    "cudnn-off": partial(_without_cudnn, _FLASH, _EFFICIENT, _MATH),
    "math-only": partial(_without_cudnn, _MATH),
    "xcompat": partial(_configured, tuned=False),
    "tuned": _configured,
    "chunked": partial(_configured, tuned=False, routes={"sdpa": "chunked"}),
}
