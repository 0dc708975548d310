"""Below autograd, so the backward pass, which is made of the same products, is routed too."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from xcompat.ops.operation import Operation, Values
from xcompat.ops.route import ELSEWHERE, TORCHS_OWN, Formula, Route, tensors_in


def _product_then_sum(bias: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    """As in BLAS, a factor of zero leaves its term out, NaN and all."""
    product = torch.mm(left, right) if alpha else left.new_zeros(len(left), right.shape[1])
    if alpha != 1:
        product.mul_(alpha)
    return product.add_(bias, alpha=beta) if beta else product


class Matmul(Operation[Values]):
    functions: ClassVar[tuple[str, ...]] = ("aten::mm", "aten::bmm", "aten::baddbmm")
    ops: ClassVar[tuple[str, ...]] = ("matmul",)
    routes: ClassVar[Mapping[str, Route]] = {"blas": TORCHS_OWN, **ELSEWHERE}

    def is_valid(self, args: Values) -> bool:
        inexact = args[0].is_floating_point() or args[0].is_complex()
        return inexact and len({(each.dtype, each.device) for each in tensors_in(args)}) == 1

    def taken(self, args: Values) -> str:
        return "blas"


class Linear(Matmul):
    functions = ("aten::addmm",)
    ops = ("linear",)
    routes = {**Matmul.routes, "matmul": Formula(_product_then_sum)}

    def is_valid(self, args: Values) -> bool:
        bias, left, right = args[:3]
        if not (super().is_valid(args) and bias.dim() <= left.dim() == right.dim() == 2):
            return False
        sizes = zip(reversed(bias.shape), (right.shape[1], left.shape[0]), strict=False)
        return bool(left.shape[1] == right.shape[0] and all(size in (1, whole) for size, whole in sizes))


OPERATIONS = (Matmul, Linear)
