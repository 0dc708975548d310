"""Moving an RNN module to the GPU has cuDNN pack its weights, before any call reaches a route."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from xcompat.ops import LIBRARY, private
from xcompat.ops.rnn import RECURRENT

if TYPE_CHECKING:
    from xcompat.ops.gate import GateLike, Steps


def _protected(gate: GateLike, pack: private.Kernel) -> private.Kernel:
    """Packing only saves cuDNN a copy, so it can be left out."""

    @functools.wraps(pack)
    def packing(weights: Sequence[Tensor], *arguments: Any) -> Any:
        try:
            if not gate.avoids(LIBRARY, "rnn", weights[0]):
                return pack(weights, *arguments)
        except RuntimeError as error:
            from xcompat.failures import classify

            if classify(str(error)) != "refusal":
                raise
        return weights[0].new_empty(0)

    return packing


def intercept(gate: GateLike, fast: bool) -> Steps:
    yield from gate.override()
    if gate.function == RECURRENT.functions[0]:
        yield private.wrap_rnn_packing(functools.partial(_protected, gate))
