"""torch's float64 kernels on the CPU judge these ops, but for the two that have none."""

from typing import Any

from torch import Tensor


def _scaled_product(args: Any) -> Tensor:
    left, right, left_scale, right_scale, bias = args[:5]
    product: Tensor = (left.double() * left_scale) @ (right.double() * right_scale)
    return product if bias is None else product + bias


REFERENCES = {
    "aten::_int_mm": lambda args: args[0].int() @ args[1].int(),
    "aten::_scaled_mm": _scaled_product,
}
