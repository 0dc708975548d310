"""A copy that torch.compile cannot optimise away: to a compiler, `clone` changes nothing."""

import functools
from typing import Any

import torch
from torch import Tensor

from xcompat.ops import private


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@functools.cache
def _library() -> Any:
    """Stays defined after undo(), since compiled code may still call it."""
    library = torch.library.Library("xcompat", "DEF")
    library.define("fresh_copy(Tensor tensor) -> Tensor")
    library.impl("fresh_copy", _copy, "CompositeExplicitAutograd")
    library.impl("fresh_copy", _copy, "Meta")
    return library


class _OpaqueCopy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Any:
        return torch.ops.xcompat.fresh_copy(tensor)

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> Any:
        return gradient


def fresh_copy(tensor: Tensor) -> Tensor:
    """Contiguous, in newly allocated memory."""
    if private.has_memory(tensor) or not private.is_traced(tensor):
        return _copy(tensor)
    _library()
    copy: Tensor = _OpaqueCopy.apply(tensor)  # type: ignore[no-untyped-call]
    return copy
