"""Errors that a kernel's launch leaves behind."""

import torch
from torch import Tensor

from xcompat.ops import private


def raise_pending_error(operand: Tensor) -> None:
    """On ROCm torch ignores a failed launch of attention, which leaves the result unwritten.

    Synchronising does not show that error. The next launch that torch checks does, so this makes one.
    """
    # A tracer would record the launch, and checkpointing wants the same ops each time.
    if torch.version.hip and not (
        private.is_traced(operand) or private.is_tracing() or private.dispatch_modes()
    ):
        torch.empty(1, device=operand.device).fill_(1)
