"""Calls that go straight to cuDNN's convolutions, as ComfyUI's Conv3d does, past torch's own choice."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from xcompat.ops import private
from xcompat.ops.convolution.kernels import Conv
from xcompat.ops.operation import dtype_name
from xcompat.policy.model import Decision
from xcompat.routing.router import Router
from xcompat.routing.rules import Rules

_rerouting = threading.local()


def _kernel(original: private.Kernel, transposed: bool, router: Router, rules: Rules) -> private.Kernel:
    def kernel(input: Tensor, weight: Tensor, padding: list[int], *rest: Any) -> Any:
        op = f"conv{'_transpose' if transposed else ''}{weight.dim() - 2}d"
        rule = rules.rule(str(input.device), op, dtype_name(input.dtype), None)
        if "cudnn" not in rule.avoid or getattr(_rerouting, "active", False):
            return original(input, weight, padding, *rest)
        extra, (stride, dilation, groups, benchmark, deterministic, tf32) = (
            rest[0] if transposed else [0],
            rest[-6:],
        )
        conv = Conv(
            input,
            weight,
            None,
            stride,
            padding,
            dilation,
            transposed,
            extra,
            groups,
            benchmark,
            deterministic,
            True,
            tf32,
        )
        _rerouting.active = True
        try:
            return router.dispatch(router.operation.make(conv))
        finally:
            _rerouting.active = False

    return private.hidden_from_compiler(kernel)


def _bans_cudnn(decision: Decision) -> bool:
    return "cudnn" in decision.avoid and decision.only is None


def upholds(decisions: list[Decision]) -> bool:
    """Whether these kernels alone keep every call off what `decisions` avoid."""
    subjects = {(each.device, each.op, each.dtype) for each in decisions}
    return private.CAN_WRAP_KERNELS and all(
        (each.avoid, each.only) == (("cudnn",), None)
        and (each.device, each.op.replace("1d", "2d"), each.dtype) in subjects  # cuDNN gets 1D calls as 2D.
        for each in decisions
    )


def intercept_direct_calls(router: Router, rules: Rules) -> Iterator[Callable[[], None]]:
    """Yields the function that removes each interception. Needs torch 2.9, like the code that makes them."""
    for suffix, transposed in (("", False), ("_transpose", True)):
        function = f"aten::cudnn_convolution{suffix}"
        if any(map(_bans_cudnn, rules.binding([f"conv{suffix}{dims}d" for dims in (2, 3)]))):
            original = private.current_kernel(function, "cuda")
            if original is not None:
                yield private.override(function, "cuda", _kernel(original, transposed, router, rules))
