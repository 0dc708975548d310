"""Calls that go straight to cuDNN's convolutions, as ComfyUI's Conv3d does, past torch's own choice."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from xcompat.ops import private

if TYPE_CHECKING:
    from xcompat.ops.gate import Ban, GateLike, Steps

_rerouting = threading.local()


def _kernel(original: private.Kernel, transposed: bool, gate: GateLike) -> private.Kernel:
    route = gate.kernel()

    def kernel(input: Tensor, weight: Tensor, padding: list[int], *rest: Any) -> Any:
        op = f"conv{'_transpose' if transposed else ''}{weight.dim() - 2}d"
        if not gate.avoids("cudnn", op, input) or getattr(_rerouting, "active", False):
            return original(input, weight, padding, *rest)
        stride, dilation, groups, benchmark, deterministic, tf32 = rest[-6:]
        geometry = stride, padding, dilation, transposed, rest[0] if transposed else [0], groups
        _rerouting.active = True
        try:
            return route(input, weight, None, *geometry, benchmark, deterministic, True, tf32)
        finally:
            _rerouting.active = False

    return private.hidden_from_compiler(kernel)


def upholds(bans: Sequence[Ban]) -> bool:
    """Whether these kernels alone keep every call off what is banned. cuDNN gets 1D calls as 2D."""
    subjects = {(ban.device, ban.op, ban.dtype) for ban in bans}
    return private.CAN_WRAP_KERNELS and all(
        ban.avoid == ("cudnn",) and (ban.device, ban.op.replace("1d", "2d"), ban.dtype) in subjects
        for ban in bans
    )


def intercept_direct_calls(gate: GateLike) -> Steps:
    """Needs torch 2.9, like the code that makes them."""
    for suffix, transposed in (("", False), ("_transpose", True)):
        function = f"aten::cudnn_convolution{suffix}"
        ops = (f"conv{suffix}2d", f"conv{suffix}3d")
        if any(ban.op in ops and "cudnn" in ban.avoid for ban in gate.bans):
            original = private.current_kernel(function, "cuda")
            if original is not None:
                yield private.override(function, "cuda", _kernel(original, transposed, gate))
