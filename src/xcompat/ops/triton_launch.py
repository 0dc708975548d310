"""What the Triton kernels share. Importing this imports Triton, which need not be installed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton

from xcompat import failures
from xcompat.ops.triton_tiles import Card, Tiles, tiles_for

VECTOR = 16
"""Bytes in the widest load. Strides are passed in this unit, which shows the compiler their alignment."""


def kernel(function: Callable[..., None]) -> Any:
    """Triton would compile again whenever a whole number became 1, or a multiple of 16, or ceased to."""
    numbers = [name for name, kind in function.__annotations__.items() if kind in ("tl.int32", "tl.int64")]
    return triton.jit(function, do_not_specialize=numbers)


@triton.jit
def _nothing() -> None:
    """Its type tells whether Triton's interpreter is on."""


@functools.cache
def tiles_on(device: torch.device) -> Tiles:
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 3):  # Its kernels took other arguments.
        raise RuntimeError(f"xcompat needs Triton 3.3 or later, not {triton.__version__}")
    if not isinstance(_nothing, triton.JITFunction):
        return tiles_for(Card("interpreter", 1 << 20))
    driver = triton.runtime.driver.active
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        target = driver.get_current_target()  # Under ZLUDA this is the Radeon, unlike torch's answer.
    shared_memory = driver.utils.get_device_properties(device.index)["max_shared_mem"]
    return tiles_for(Card(f"sm_{target.arch}" if target.backend == "cuda" else target.arch, shared_memory))


@functools.lru_cache(maxsize=4096)
def _launcher(*call: Hashable) -> list[Any]:
    """Holds the compiled kernel of such a call, which Triton would take 20 microseconds to find again."""
    return []


def launch(
    function: Any, blocks: int, tensors: Sequence[Any], *numbers: Any, warps: int, stages: int
) -> None:
    """`tensors` start at a whole vector. The grid has one dimension, since the others end at 65,535."""
    device = tensors[0].get_device()
    known = _launcher(id(function), device, numbers, *[each is not None and each.dtype for each in tensors])
    with torch.cuda.device(device):
        if known:
            known[0][blocks, 1, 1](*tensors, *numbers)
            return
        try:
            compiled = function[blocks, 1, 1](*tensors, *numbers, num_warps=warps, num_stages=stages)
        except Exception as error:  # Each stage of Triton's compiler has errors of its own.
            raise RuntimeError(f"Triton cannot build the kernel: {failures.first_line(error)}") from error
    if compiled is not None:  # The interpreter compiles nothing.
        known.append(compiled)
