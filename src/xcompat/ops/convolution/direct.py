"""Calls that go straight to cuDNN's convolutions, as ComfyUI's Conv3d does, past torch's own choice."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from xcompat.ops import private
from xcompat.ops.convolution.kernels import Conv
from xcompat.ops.operation import Ban, Router, dtype_name

_rerouting = threading.local()


def _kernel(original: private.Kernel, transposed: bool, router: Router) -> private.Kernel:
    def kernel(input: Tensor, weight: Tensor, padding: list[int], *rest: Any) -> Any:
        op = f"conv{'_transpose' if transposed else ''}{weight.dim() - 2}d"
        avoided = router.avoided(str(input.device), op, dtype_name(input.dtype))
        if "cudnn" not in avoided or getattr(_rerouting, "active", False):
            return original(input, weight, padding, *rest)
        stride, dilation, groups, benchmark, deterministic, tf32 = rest[-6:]
        geometry = stride, padding, dilation, transposed, rest[0] if transposed else [0], groups
        conv = Conv(input, weight, None, *geometry, benchmark, deterministic, True, tf32)
        _rerouting.active = True
        try:
            return router.dispatch(conv.per_dimension())
        finally:
            _rerouting.active = False

    return private.hidden_from_compiler(kernel)


def upholds(bans: list[Ban]) -> bool:
    """Whether these kernels alone keep every call off what is banned. cuDNN gets 1D calls as 2D."""
    subjects = {ban[:3] for ban in bans}
    return private.CAN_WRAP_KERNELS and all(
        ban.routes == ("cudnn",) and (ban.device, ban.op.replace("1d", "2d"), ban.dtype) in subjects
        for ban in bans
    )


def intercept_direct_calls(router: Router) -> Iterator[Callable[[], None]]:
    """Yields the function that removes each interception. Needs torch 2.9, like the code that makes them."""
    for suffix, transposed in (("", False), ("_transpose", True)):
        function = f"aten::cudnn_convolution{suffix}"
        ops = (f"conv{suffix}2d", f"conv{suffix}3d")
        if any(ban.op in ops and "cudnn" in ban.routes for ban in router.bans):
            original = private.current_kernel(function, "cuda")
            if original is not None:
                yield private.override(function, "cuda", _kernel(original, transposed, router))
