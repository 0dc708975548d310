"""The gradients of convolutions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from xcompat.ops import LIBRARY, private
from xcompat.ops.convolution import GRADIENTS
from xcompat.ops.convolution.as_matmul import column_elements
from xcompat.ops.convolution.kernels import Conv, window
from xcompat.ops.convolution.routes import (
    COLUMN_BYTES,
    ROUTES,
    laid_out,
    memory_format_of,
    passes_index_limit,
    sample_passes_index_limit,
)
from xcompat.ops.convolution.tiles import weight_gradient_in_tiles
from xcompat.ops.operation import HALF_TYPES, Guard, KernelOf, Operation, operation_for
from xcompat.ops.route import ELSEWHERE, TORCHS_OWN, Route, Run

if TYPE_CHECKING:
    from xcompat.ops.axes import Axes

_SAMPLES_SUMMED_SAFELY = 128


class Gradients(NamedTuple):
    """The arguments of aten::convolution_backward."""

    gradient: Tensor
    input: Tensor
    weight: Tensor
    bias_sizes: Sequence[int] | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int
    wanted: Sequence[bool]
    """Of the input, the weight and the bias."""

    @property
    def conv(self) -> Conv:
        return Conv(self.input, self.weight, None, *self[4:10], *private.convolution_flags())

    @property
    def mirrored(self) -> Conv:
        """The convolution of the gradient that gives the input's gradient."""
        plain = self.conv._replace(
            input=self.gradient, transposed=not self.transposed, output_padding=[0] * len(self.stride)
        )
        if self.transposed:
            return plain
        missing = zip(self.input.shape[2:], plain.output_shape[2:], strict=True)
        return plain._replace(output_padding=[size - reached for size, reached in missing])


def _sums_samples_in_half_precision(args: Gradients) -> bool:
    """Native kernels add each sample's weight gradient to a total of the weight's own type."""
    fused_depthwise = args.input.is_cuda and not args.transposed and 1 < args.groups == args.input.shape[1]
    many = args.input.shape[0] > _SAMPLES_SUMMED_SAFELY
    return args.wanted[1] and many and args.input.dtype in HALF_TYPES and not fused_depthwise


def _of_parameters(args: Gradients, budget: int) -> tuple[Tensor | None, ...]:
    pieces = -(-4 * column_elements(args.conv) // budget)
    weight = weight_gradient_in_tiles(args.conv, args.gradient, pieces) if args.wanted[1] else None
    return None, weight, args.gradient.sum([0, *range(2, args.gradient.dim())]) if args.wanted[2] else None


class _Mirrored(Route):
    """The input's gradient as a convolution on the forward route of the same name; the others as products."""

    works_in_pieces = True

    def __init__(self, name: str) -> None:
        self._name = name

    def objections(self, operation: ConvolutionBackward, args: Gradients) -> Iterator[str]:
        if not args.wanted[0] and self._name != "matmul":
            yield "it gives only the input's gradient"
        yield from ROUTES[self._name].objections(operation.forward, args.conv)

    def kernel(self, operation: ConvolutionBackward, like: Gradients, budget: int | None) -> Run:
        if not like.wanted[0]:
            if self._name != "matmul":  # torch's own kernel for them has no pieces.
                return operation.stock
            return lambda args: _of_parameters(args, budget or COLUMN_BYTES)
        run, sizes = ROUTES[self._name].kernel(operation.forward, like.mirrored, budget), like.input.shape[2:]
        return lambda args: (window(run(args.mirrored), [0] * len(sizes), sizes), None, None)


class ConvolutionBackward(Operation[Gradients]):
    """torch picks the backward kernels afresh, so they have their own routes."""

    overloads = GRADIENTS
    routes = {
        LIBRARY: TORCHS_OWN,
        **{name: _Mirrored(name) for name in ("forward_conv", "triton", "native", "matmul")},
        **ELSEWHERE,
    }
    guards = (
        Guard("conv-index-limit", lambda args: passes_index_limit(args.conv)),
        Guard("conv-sample-limit", lambda args: sample_passes_index_limit(args.conv)),
        Guard("conv-gradient-rounding", _sums_samples_in_half_precision),
    )

    def __init__(self, function: str, device_type: str, kernel_of: KernelOf) -> None:
        super().__init__(function, device_type, kernel_of)
        self.forward = operation_for("aten::_convolution", device_type, kernel_of)

    def make(self, values: Sequence[Any]) -> Gradients:
        conv = Conv(values[1], values[2], None, *values[4:10]).per_dimension()
        return Gradients._make((*values[:4], *conv[3:9], values[10]))

    def op(self, args: Gradients) -> str:
        return f"{args.conv.op}_backward_{'data' if args.wanted[0] else 'weight'}"

    def key(self, gradient: Tensor, input: Tensor, weight: Tensor, _: Any, *rest: Any) -> Hashable:
        geometry = (*rest[0], *rest[1], *rest[2], *rest[4], rest[3], rest[5], *rest[6])
        strides = input.stride(), weight.stride()  # Depthwise calls go to the library only in channels_last.
        return gradient.shape, input.shape, weight.shape, strides, input.dtype, input.get_device(), geometry

    def parts(self, args: Gradients) -> list[Gradients]:
        if not args.wanted[0] or not any(args.wanted[1:]):
            return [args]
        return [args._replace(wanted=[True, False, False]), args._replace(wanted=[False, *args.wanted[1:]])]

    def join(self, results: list[Any]) -> Any:
        return results[0][0], *results[-1][1:]

    def is_valid(self, args: Gradients) -> bool:
        conv = args.conv
        return self.forward.is_valid(conv) and list(args.gradient.shape) == conv.output_shape

    def taken(self, args: Gradients) -> str:
        return self.forward.taken(args.conv)

    def axes(self, args: Gradients) -> Axes | None:
        """The bias's gradient is whole in each part of the channels, so a split must not sum it."""
        from xcompat.ops.axes import labelled

        plane = "." * args.conv.dims
        image, weight = (
            f"{'.' if args.wanted[1] else 'a'}b{plane}",
            ("b." if args.transposed else ".b") + plane,
        )
        labels = {"grad_output": f"{image[0]}.{plane}", "input": image, "weight": weight}
        return (
            None
            if args.groups > 1 or (args.wanted[2] and self.exempt)
            else labelled(self.named(args), labels, image, weight, "")
        )

    def layout(self, like: Gradients, taken: str) -> Callable[[Any], Any]:
        order = memory_format_of(like.conv)
        return lambda found: (
            *(each if each is None else laid_out(each, order) for each in found[:2]),
            found[2],
        )
