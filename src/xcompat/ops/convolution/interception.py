"""Every way from Python to a convolution's kernels, each closed as cheaply as it can be."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from xcompat.ops import private
from xcompat.ops.convolution import direct
from xcompat.ops.convolution.fast_path import ConvolutionFastPath

if TYPE_CHECKING:
    from xcompat.ops.gate import GateLike, Steps


def _watched(owner: Any, name: str, gate: GateLike) -> Steps:
    """TorchScript and direct calls of cuDNN get past the router where nothing is banned, so they wait for all verdicts.

    Intercepting the kernels that they reach would slow every convolution of an app that never uses some of the ops.
    """
    original, is_compiling = getattr(owner, name), torch.compiler.is_dynamo_compiling

    @functools.wraps(original)
    def door(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            gate.test_open_subjects()
        return original(*args, **kwargs)

    stored = vars(owner)[name]

    def restore() -> None:
        if vars(owner)[name] is door:
            setattr(owner, name, stored)

    setattr(owner, name, door)
    yield restore
    if owner is torch:
        yield private.alias_in_torchscript(door, name)


def intercept(gate: GateLike, fast: bool) -> Steps:
    # Traced TorchScript enters where the fast path does, so it must not be able to reach a faulty kernel.
    if fast and not gate.holds_flags and (not gate.bans or direct.upholds(gate.bans)):
        yield ConvolutionFastPath(gate).remove
    else:
        yield from gate.override()
    if gate.has_open_subjects:
        for owner, name in private.ways_past_convolution():
            yield from _watched(owner, name, gate)
    if gate.device_type == "cuda":
        yield from direct.intercept_direct_calls(gate)
