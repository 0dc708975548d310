"""An op that no family knows, described by its schema alone."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from xcompat.calls import TensorSpec
from xcompat.ops import part_of, private
from xcompat.ops.operation import KernelOf, Operation, Values
from xcompat.ops.route import Route, map_values, tensors_in

_AMBIGUOUS = r"linalg_(?!vector_norm|cross)|svd|unique|geqrf|ormqr|histc|histogram|_cudnn_|miopen_|mkldnn_"
"""Signs, orders and pivots may differ, or the CPU has no such kernel."""
_RACING = r"index_put|index_copy|::put|scatter_?\.|max_unpool"
"""Of several writes to one place, a GPU keeps any."""
_WITH_STEPS = r"::(eq|ne|lt|le|gt|ge|isin|bucketize|searchsorted|remainder|fmod)_?\."
"""The least rounding of an operand can make their result jump."""
_WITH_SCRATCH = r"_forward$|embedding_bag|ctc_loss|batch_norm(?!_backward)|_weight_norm_interface$"
"""Their further outputs are buffers that each kernel fills in its own way."""


def _with_numbers_as_tensors(kernel: private.Kernel, places: list[int], *args: Any, **kwargs: Any) -> Any:
    """In `x + 1` Python gets a number where the kernel wants a tensor. It must not change the result's dtype."""
    numbers = [at for at in places if at < len(args) and isinstance(args[at], (int, float, complex))]
    if not numbers:
        return kernel(*args, **kwargs)
    given, other = list(args), next(tensors_in(args), None)
    for at in numbers:
        dtype = None if other is None else torch.result_type(other, args[at])
        if other is not None and other.dim() and dtype == other.dtype and other.is_floating_point():
            dtype = torch.float64
        elif other is not None and other.dim() and dtype == other.dtype and type(args[at]) is int:
            dtype = torch.int64
        given[at] = torch.tensor(args[at], dtype=dtype, device="cpu")
    return kernel(*given, **kwargs)


def _in_common_dtype(pair: Values) -> list[Any]:
    """`x == 0.1` rounds the number to the dtype of x. That must come before any widening."""
    dtype = torch.result_type(*pair)

    def rounded(value: Any) -> Any:
        return (
            value.to(dtype)
            if isinstance(value, Tensor)
            else torch.tensor(value, dtype=torch.float64).to(dtype).item()
        )

    return [rounded(each) if dtype.is_floating_point else each for each in pair]


class AnyOp(Operation[Values]):
    routes: ClassVar[dict[str, Route]] = {}
    fills = dict.fromkeys(("rstd", "running_var", "save_invstd", "total_weight"), "positive")

    def __init__(self, function: str, device_type: str, kernel_of: KernelOf) -> None:
        super().__init__(function, device_type, kernel_of)
        self._has_steps = bool(re.search(_WITH_STEPS, function))
        self._places = {each.name: at for at, each in enumerate(self.parameters)}
        self.original = functools.partial(
            _with_numbers_as_tensors, self.original, private.tensor_places(function)
        )

    def _named(self, args: Values, name: str) -> Any:
        return args[self._places[name]] if name in self._places else None

    def _with(self, args: Sequence[Any], name: str, value: Any) -> Values:
        return tuple(value if at == self._places.get(name) else each for at, each in enumerate(args))

    def op(self, args: Values) -> str:
        return self.function

    def make(self, values: Sequence[Any]) -> Values:
        widens = "half_to_float" in self._places and values[0].dtype == torch.float16 and values[0].is_cuda
        return (
            tuple(values)
            if widens or "half_to_float" not in self._places
            else self._with(values, "half_to_float", False)
        )

    def lead(self, args: Values) -> Tensor:
        """A factory has no tensor, so an empty one stands for its result."""
        tensors = list(tensors_in(args))
        if tensors and (self._named(args, "device") is None or tensors[0].device.type == self.device_type):
            return max(
                tensors,
                key=lambda each: (
                    each.device.type == self.device_type,
                    each.is_floating_point(),
                    each.dim() > 0,
                ),
            )
        given = self.spelled_out(args)
        dtype = self._named(given, "dtype") or (tensors[0].dtype if tensors else torch.int64)
        return torch.empty(0, dtype=dtype, device=self._named(args, "device") or "cpu")

    def spelled_out(self, args: Values) -> Values:
        if self._has_steps:
            return (*_in_common_dtype(args[:2]), *args[2:])
        if "dtype" not in self._places or self._named(args, "dtype") or any(True for _ in tensors_in(args)):
            return args
        follows_numbers = re.search("arange|full|indices|randperm|randint", self.function)
        is_real = not follows_numbers or any(isinstance(each, float) for each in args)
        return self._with(args, "dtype", torch.get_default_dtype()) if is_real else args

    def written(self, args: Values) -> list[int]:
        """The schemas of batch norm's kernels do not say that training updates the statistics."""
        if self._named(args, "training") and self._named(args, "running_mean") is not None:
            return sorted({*self._written, self._places["running_mean"], self._places["running_var"]})
        return self._written

    def is_valid(self, args: Values) -> bool:
        return all(each.layout == torch.strided and not each.is_nested for each in tensors_in(args))

    def layout(self, like: Values, taken: str) -> Callable[[Any], Any]:
        # Fake tensors would give a number in a tensor's place to the real op, and so to this route again.
        is_constant = private.tensor_places(self.function) and not any(True for _ in tensors_in(like))
        models = None if self.written(like) or is_constant else private.result_models(self.enter, like)
        if models is None:
            return super().layout(like, taken)

        def laid_out(output: Any) -> Any:
            expected = iter(models)

            def fitted(value: Any) -> Any:
                model = next(expected, None)
                if model is None or not isinstance(value, Tensor) or value.shape != model[0]:
                    return value
                if (value.stride(), value.dtype) == model[1:]:
                    return value
                return value.new_empty_strided(*model[:2], dtype=model[2]).copy_(value)

            return map_values(fitted, output)

        return laid_out

    def why_incomparable(self, args: Values) -> str:
        if re.search(_AMBIGUOUS, self.function) or (
            self.device_type != "cpu" and re.search(_RACING, self.function)
        ):
            return "it has no one right answer on the CPU"
        return "its result is random" if private.has_tag(self.function, "nondeterministic_seeded") else ""

    def exact(self, args: Values) -> Any:
        return part_of("any_op", "reference").get(self.function, self.enter)(args)

    def meaningful(self, args: Values, outputs: list[Any]) -> list[Any]:
        return outputs[:1] if re.search(_WITH_SCRATCH, self.function) else super().meaningful(args, outputs)

    def describe_tensor(self, name: str, tensor: Tensor) -> TensorSpec:
        """Integers may be indices, and zero is the only one that is always in range."""
        spec = super().describe_tensor(name, tensor)
        is_whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
        return replace(spec, scale=0.0) if is_whole and tensor.element_size() > 1 else spec
