"""Moving an RNN module to the GPU has cuDNN pack its weights, before any call reaches a route."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from xcompat import failures
from xcompat.ops import private
from xcompat.ops.operation import dtype_name


def protect_packing(is_avoided: Callable[[str, str], bool]) -> Callable[[], object]:
    """Packing only saves cuDNN a copy, so it can be left out. `is_avoided` takes a device and a dtype."""

    def around(pack: private.Kernel) -> private.Kernel:
        @functools.wraps(pack)
        def packing(weights: Sequence[Tensor], *arguments: Any) -> Any:
            first = weights[0]
            try:
                if not is_avoided(str(first.device), dtype_name(first.dtype)):
                    return pack(weights, *arguments)
            except RuntimeError as error:
                if failures.classify(str(error)) != "refusal":
                    raise
            return first.new_empty(0)

        return packing

    return private.wrap_rnn_packing(around)
