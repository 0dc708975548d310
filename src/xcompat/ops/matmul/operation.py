"""Below autograd, so the backward pass, which is made of the same products, is routed too."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from xcompat.ops.matmul import LINEAR, MATMUL
from xcompat.ops.operation import Guard, Operation, Values, spans
from xcompat.ops.route import ELSEWHERE, TORCHS_OWN, Formula, Route, Run, tensors_in

TALLEST = 1 << 19


def _left(args: Values) -> int:
    """Its place, which a term to add may precede."""
    return sum(isinstance(each, Tensor) for each in args) - 2


def _is_too_tall(args: Values) -> bool:
    left = args[_left(args)]
    return bool(left.dtype == torch.float32 and left.dim() == 2 and len(left) > TALLEST)


def _in_rows(args: Values, run: Run) -> Tensor:
    at, rows = _left(args), len(args[_left(args)])

    def piece(span: tuple[int, int]) -> Values:
        cut = (
            each.narrow(0, *span) if each.dim() == 2 and len(each) == rows else each
            for each in args[: at + 1]
        )
        return *cut, *args[at + 1 :]

    return torch.cat([run(piece(span)) for span in spans(rows, TALLEST // 2)])


def _product_then_sum(bias: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    """As in BLAS, a factor of zero leaves its term out, NaN and all."""
    product = torch.mm(left, right) if alpha else left.new_zeros(len(left), right.shape[1])
    if alpha != 1:
        product.mul_(alpha)
    return product.add_(bias, alpha=beta) if beta else product


class Matmul(Operation[Values]):
    overloads = MATMUL
    routes: ClassVar[Mapping[str, Route]] = {"blas": TORCHS_OWN, **ELSEWHERE}
    guards = (Guard("product-row-limit", _is_too_tall, _in_rows),)

    def is_valid(self, args: Values) -> bool:
        inexact = args[0].is_floating_point() or args[0].is_complex()
        return inexact and len({(each.dtype, each.device) for each in tensors_in(args)}) == 1

    def taken(self, args: Values) -> str:
        return "blas"


class Linear(Matmul):
    overloads = LINEAR
    routes = {**Matmul.routes, "matmul": Formula(_product_then_sum)}

    def is_valid(self, args: Values) -> bool:
        bias, left, right = args[:3]
        if not (super().is_valid(args) and bias.dim() <= left.dim() == right.dim() == 2):
            return False
        sizes = zip(reversed(bias.shape), (right.shape[1], left.shape[0]), strict=False)
        return bool(left.shape[1] == right.shape[0] and all(size in (1, whole) for size, whole in sizes))


OPERATIONS = (Matmul, Linear)
