"""They have one kernel in torch, and are intercepted only where the probe found it broken."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from xcompat.ops import private
from xcompat.ops.layer_norm import LAYER_NORM, RMS_NORM
from xcompat.ops.operation import Operation, Values
from xcompat.ops.route import ELSEWHERE, TORCHS_OWN, Formula, Route, Run, tensors_in, widened

_LEAST_HALF_EPSILON = 1e-6


def _scaled(values: Tensor, shape: list[int], weight: Tensor | None, epsilon: float) -> Tensor:
    normal = values * (values.square().mean(list(range(-len(shape), 0)), keepdim=True) + epsilon).rsqrt()
    return normal if weight is None else normal * weight


def _layer_norm(
    input: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, epsilon: float, *_: object
) -> Tensor:
    values = widened(input)
    normal = _scaled(values - values.mean(list(range(-len(shape), 0)), keepdim=True), shape, weight, epsilon)
    return (normal if bias is None else normal + bias).to(input.dtype)


def _rms_norm(input: Tensor, shape: list[int], weight: Tensor | None, epsilon: float | None) -> Tensor:
    values = widened(input)
    return _scaled(values, shape, weight, torch.finfo(values.dtype).eps if epsilon is None else epsilon).to(
        input.dtype
    )


class _AsGroupNorm(Route):
    """Each row is a sample of one group. That takes two launches, where the formula takes about ten."""

    def objections(self, operation: Operation[Values], args: Values) -> Iterator[str]:
        if len(args[1]) > 1:
            yield "it normalizes one dimension only"
        if args[0].dtype == torch.float16 and args[4] < _LEAST_HALF_EPSILON:
            yield "the kernel holds epsilon in float16, where it would underflow"

    def kernel(self, operation: Operation[Values], like: Values, budget: int | None) -> Run:
        shape = like[0].shape
        return lambda args: private.untracked_view(
            torch.group_norm(args[0].reshape(-1, shape[-1]), 1, *args[2:5]), shape
        )


class _Norm(Operation[Values]):
    def is_valid(self, args: Values) -> bool:
        input, shape = args[0], tuple(args[1])
        # Only the CPU takes float32 parameters beside half precision, and then they must all be.
        dtypes = {each.dtype for each in tensors_in(args[2:4])}
        is_mixed = dtypes == {torch.float32} and widened(input.new_empty(0)).dtype == torch.float32
        return (
            super().is_valid(args)
            and input.is_floating_point()
            and input.numel() > 0
            and input.shape[-len(shape) :] == shape != ()
            and all(each.shape == shape for each in tensors_in(args[2:4]))
            and (dtypes <= {input.dtype} or (is_mixed and not input.is_cuda))
        )


class LayerNorm(_Norm):
    overloads = LAYER_NORM
    routes = {
        "native": TORCHS_OWN,
        "decomposed": Formula(_layer_norm),
        "group_norm": _AsGroupNorm(),
        **ELSEWHERE,
    }

    def layout(self, like: Values, taken: str) -> Callable[[Tensor], Tensor]:
        return Tensor.contiguous


class RmsNorm(_Norm):
    overloads = RMS_NORM
    routes = {"native": TORCHS_OWN, "decomposed": Formula(_rms_norm), **ELSEWHERE}

    def layout(self, like: Values, taken: str) -> Callable[[Tensor], Tensor]:
        memory_format = private.suggested_format(like[0])
        return lambda output: output.contiguous(memory_format=memory_format)


OPERATIONS = (LayerNorm, RmsNorm)
