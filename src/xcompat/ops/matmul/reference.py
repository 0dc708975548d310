"""Matrix products by numpy. They travel as lists, because an old torch cannot talk to numpy 2."""

import numpy
import torch
from torch import Tensor


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.tensor((numpy.array(left.tolist()) @ numpy.array(right.tolist())).tolist(), dtype=left.dtype)


REFERENCES = {
    "aten::mm": lambda args: _product(*args),
    "aten::bmm": lambda args: _product(*args),
    "aten::addmm": lambda args: args[0] * args[3] + _product(args[1], args[2]) * args[4],
}
