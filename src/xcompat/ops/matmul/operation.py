"""Ops with one kernel in torch. They are intercepted only where the probe found it broken."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from xcompat.ops import private
from xcompat.ops.operation import Operation, Values, map_tensors


class Matmul(Operation[Values]):
    """Below autograd, so the backward pass, which is made of the same products, is routed too."""

    functions: ClassVar[tuple[str, ...]] = ("aten::mm", "aten::bmm", "aten::baddbmm")
    ops: ClassVar[tuple[str, ...]] = ("matmul",)

    def is_valid(self, args: Values) -> bool:
        return (
            super().is_valid(args) and len({each.dtype for each in args[:3] if hasattr(each, "dtype")}) == 1
        )

    def taken(self, args: Values) -> str:
        return "blas"


class Linear(Matmul):
    """With a bias torch uses another library (cuBLASLt, hipBLASLt) than for a plain product."""

    functions = ("aten::addmm",)
    ops = ("linear",)

    def accepts(self, route: str, args: Values) -> bool:
        return (route == "matmul" and args[1].is_floating_point()) or super().accepts(route, args)

    def run(self, route: str, args: Values, taken: str) -> Any:
        if route != "matmul":
            return super().run(route, args, taken)
        bias, left, right, beta, alpha = args
        product = torch.mm(left, right)
        if alpha != 1:
            product.mul_(alpha)
        return product.add_(bias, alpha=beta) if beta else product


class Fourier(Operation[Values]):
    functions = ("aten::_fft_r2c", "aten::_fft_c2r", "aten::_fft_c2c")
    ops = ("fft",)

    def original_on_old_torch(self, *args: Any, **kwargs: Any) -> Any:
        # Some `out` twins of the transforms call the overridden op; the CPU's kernel is in reach of a GPU's.
        if self.device_type == "cpu":
            return super().original_on_old_torch(*args, **kwargs)
        return self.run("cpu", self.parse(args, kwargs), "native")


class ShortTimeFourier(Operation[Values]):
    functions = ("aten::stft", "aten::stft.center", "aten::istft")
    ops = ("stft", "stft_backward")


class TopK(Operation[Values]):
    functions = ("aten::topk",)
    ops = ("topk",)

    def original_on_old_torch(self, *args: Any, **kwargs: Any) -> Any:
        values, indices = args[0].new_empty(0), args[0].new_empty(0, dtype=torch.int64)
        return private.overload("aten::topk.values")(*args, **kwargs, values=values, indices=indices)

    def is_valid(self, args: Values) -> bool:
        input, count, axis = args[:3]
        return bool(-input.dim() <= axis < input.dim() and 0 <= count <= input.shape[axis])

    def accepts(self, route: str, args: Values) -> bool:
        return route == "decomposed" or super().accepts(route, args)

    def run(self, route: str, args: Values, taken: str) -> Any:
        if route != "decomposed":
            return super().run(route, args, taken)
        input, count, axis, largest = args[:4]
        ranked = tuple(input.sort(axis, descending=largest))
        return map_tensors(lambda tensor: tensor.narrow(axis, 0, count).contiguous(), ranked)


class Suppression(Operation[Values]):
    functions = ("torchvision::nms",)
    ops = ("nms",)

    def original_on_old_torch(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_type == "cpu":
            raise NotImplementedError("this torch cannot route nms on the CPU")
        return self.run("cpu", self.parse(args, kwargs), "native")
