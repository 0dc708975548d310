"""They have one kernel in torch, and are intercepted only where the probe found it broken."""

from typing import Any

import torch
from torch import Tensor

from xcompat.ops import private
from xcompat.ops.operation import Operation, Values
from xcompat.ops.route import ELSEWHERE, TORCHS_OWN, Formula
from xcompat.ops.selection import SUPPRESSION, TOP_K


def _by_sorting(input: Tensor, count: int, axis: int, largest: bool, *_: object) -> Values:
    return tuple(each.narrow(axis, 0, count).contiguous() for each in input.sort(axis, descending=largest))


class TopK(Operation[Values]):
    overloads = TOP_K
    routes = {"native": TORCHS_OWN, "decomposed": Formula(_by_sorting), **ELSEWHERE}

    def original_on_old_torch(self, *args: Any, **kwargs: Any) -> Any:
        values, indices = args[0].new_empty(0), args[0].new_empty(0, dtype=torch.int64)
        return private.overload("aten::topk.values")(*args, **kwargs, values=values, indices=indices)

    def is_valid(self, args: Values) -> bool:
        input, count, axis = args[:3]
        is_ordered = input.dtype != torch.bool and not input.is_complex()
        return bool(is_ordered and -input.dim() <= axis < input.dim() and 0 <= count <= input.shape[axis])

    def comparable(self, args: Values, output: Any) -> Any:
        """Among equal values any index is right."""
        input, _, axis, _, is_sorted = args
        found = output[0], input.gather(axis, output[1])
        return found if is_sorted else tuple(each.sort(axis).values for each in found)


class Suppression(Operation[Values]):
    overloads = SUPPRESSION
    routes = {"native": TORCHS_OWN, **ELSEWHERE}

    def original_on_old_torch(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_type == "cpu":
            raise NotImplementedError("this torch cannot route nms on the CPU")
        return self.run("cpu", self.parse(args, kwargs), "native")


OPERATIONS = (TopK, Suppression)
