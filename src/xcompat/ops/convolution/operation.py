"""Convolutions and transposed convolutions in 1 to 3 dimensions, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xcompat.ops import OPS, private
from xcompat.ops.convolution import kernels
from xcompat.ops.convolution.as_matmul import column_elements, conv_as_matmul, scratch_elements
from xcompat.ops.convolution.kernels import Conv, RunConv
from xcompat.ops.convolution.phases import transposed_as_forward
from xcompat.ops.convolution.tiles import in_tiles, weight_gradient_in_tiles
from xcompat.ops.operation import HALF_TYPES, INDEX_LIMIT, Guard, Operation

_COLUMN_BYTES = 256 << 20
"""What the routes that unfold their input may hold at once."""
_COPY_BYTES = 2 << 30
"""Rewrites on the library copy their operands; beyond this they work in tiles."""
_COLUMNS_PER_REWRITE, _COLUMNS_PER_WEIGHT = 16 << 20, 4
"""An H100 unfolds this many elements in the time that a rewrite takes to start, and to flip one weight."""
_SAMPLES_SUMMED_SAFELY = 128
_LIBRARY_BACKENDS = ("Cudnn", "Miopen", "Mkldnn", "???")  # torch has no name for oneDNN's transposed one.
_REWRITES = ("forward_conv", "transposed_conv", "conv2d_slices")


def _per_dimension(values: Sequence[int], weight: Tensor) -> Sequence[int]:
    return list(values) * (weight.dim() - 2) if len(values) == 1 else values


def _with_global_flags(conv: Conv) -> Conv:
    return Conv._make((*conv[:9], *private.convolution_flags()))


def _op_name(conv: Conv) -> str:
    return f"conv{'_transpose' if conv.transposed else ''}{conv.dims}d"


def _largest_operand(conv: Conv) -> int:
    return max(conv.input.numel(), math.prod(conv.output_shape))


def _passes_index_limit(conv: Conv) -> bool:
    return _largest_operand(conv) > INDEX_LIMIT


def _sample_passes_index_limit(conv: Conv) -> bool:
    """torch splits a batch for the library by itself."""
    return _largest_operand(conv) // conv.input.shape[0] > INDEX_LIMIT


def _in_indexable_tiles(conv: Conv, run: RunConv) -> Tensor:
    return in_tiles(conv, run, -(-2 * _largest_operand(conv) // INDEX_LIMIT), _layout(conv))


def _layout(conv: Conv) -> torch.memory_format:
    """The layout of torch's own result, which compiled code asserts."""
    if conv.dims == 1:
        return torch.contiguous_format
    return private.conv_memory_format(conv.input, conv.weight, private.conv_backend(*conv[:9]))


def _laid_out(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    tensor = tensor.contiguous(memory_format=memory_format)
    # A slice of something larger would keep all of it alive, and may be misaligned.
    return tensor.clone(memory_format=memory_format) if tensor.storage_offset() else tensor


class Convolution(Operation[Conv]):
    # Every convolution passes through this one, also those in traced TorchScript and compiled code.
    functions = ("aten::_convolution",)
    ops = tuple(name for name, op in OPS.items() if op.kind in ("conv", "conv_transpose"))
    guards = (
        Guard("conv-index-limit", _passes_index_limit, _in_indexable_tiles),
        Guard("conv-sample-limit", _sample_passes_index_limit, _in_indexable_tiles),
    )
    may_refuse = True
    ambient = ("benchmark", "deterministic", "cudnn_enabled", "allow_tf32")

    def make(self, values: Sequence[Any]) -> Conv:
        conv = Conv(*values)
        if (
            len(conv.stride)
            == len(conv.padding)
            == len(conv.dilation)
            == len(conv.output_padding)
            == conv.dims
        ):
            return conv
        return conv._replace(
            stride=_per_dimension(conv.stride, conv.weight),
            padding=_per_dimension(conv.padding, conv.weight),
            dilation=_per_dimension(conv.dilation, conv.weight),
            output_padding=_per_dimension(conv.output_padding, conv.weight),
        )

    def key(self, input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Hashable:
        geometry = (*rest[0], *rest[1], *rest[2], *rest[4], rest[3], rest[5], rest[6], rest[8])
        types = input.dtype, weight.dtype, None if bias is None else (bias.dtype, bias.shape)
        return input.shape, weight.shape, input.stride(), weight.stride(), types, input.get_device(), geometry

    def enter(self, args: Conv) -> Any:
        return torch.convolution(*args[:9])

    def with_current_flags(self, args: Conv) -> Conv:
        return _with_global_flags(args)

    def op(self, args: Conv) -> str:
        return _op_name(args)

    def is_valid(self, args: Conv) -> bool:
        operands = {(each.dtype, each.device, each.layout) for each in args[:3] if each is not None}
        return (
            operands == {(args.input.dtype, args.input.device, torch.strided)}
            and args.input.is_floating_point()
            and args.input.dim() == args.weight.dim()
            and args.input.numel() > 0
            and min(args.output_shape) > 0
            and all(
                extra < max(step, gap)
                for extra, step, gap in zip(args.output_padding, args.stride, args.dilation, strict=True)
            )
        )

    def taken(self, args: Conv) -> str:
        backend = private.conv_backend(*args[:9]).name
        if self.device_type != "cpu" and args.cudnn_enabled != private.get_flag("cudnn.enabled"):
            # Traced TorchScript carries the flag as it was when traced.
            return self.library if args.cudnn_enabled else "native"
        return self.library if backend.startswith(_LIBRARY_BACKENDS) else "native"

    def accepts(self, route: str, args: Conv) -> bool:
        if route == self.library:
            return self.device_type == "cpu" and not args.transposed and self._has_library(args)
        if route == "transposed_conv" and not kernels.fits_transposed(args):
            return False
        if route in _REWRITES:
            return self._has_library(args)
        return route in ("native", "matmul") or super().accepts(route, args)

    def _has_library(self, conv: Conv) -> bool:
        return private.onednn_supports(conv.input.dtype) if self.device_type == "cpu" else conv.cudnn_enabled

    def _on_library(self, conv: Conv) -> Tensor:
        def onednn(flat: Conv) -> Tensor:
            bias = None if flat.bias is None else flat.bias.contiguous()  # oneDNN ignores its strides.
            return torch.mkldnn_convolution(
                *flat[:2], bias, flat.padding, flat.stride, flat.dilation, flat.groups
            )

        if self.device_type == "cpu" and not conv.transposed:  # torch leaves oneDNN out for small calls.
            return kernels.as_conv2d(conv, onednn)
        output: Tensor = self.original(*conv)
        return output

    def _on_native(self, conv: Conv) -> Tensor:
        if self.device_type == "cpu":
            return kernels.native_on_cpu(conv)
        output: Tensor = self.original(*conv[:11], False, conv.allow_tf32)
        return output

    def _kernel(self, route: str, conv: Conv) -> RunConv:
        rewrite: Callable[[Conv, RunConv], Tensor]
        if route in ("native", "matmul"):
            return self._on_native if route == "native" else conv_as_matmul
        if route == "conv2d_slices":
            rewrite = kernels.conv3d_as_conv2d
        elif route == "forward_conv" and conv.transposed:
            rewrite = transposed_as_forward
        elif route == "transposed_conv":
            rewrite = kernels.forward_as_transposed
        else:
            return self._on_library
        return lambda piece: rewrite(piece, self._on_library)

    def run(self, route: str, args: Conv, taken: str) -> Any:
        if route in ("float32", "cpu"):
            return _laid_out(super().run(route, args, taken), _layout(args))
        if self.is_stock(route, args, taken):
            return self.stock(args)
        return self.run_within(_budget(route), route, args, taken)

    def _runner(self, route: str, like: Conv, taken: str) -> RunConv:
        if route in ("float32", "cpu"):
            return super()._runner(route, like, taken)
        return self._tiled(_budget(route), route, like)

    def _tiled(self, budget: int, route: str, like: Conv) -> RunConv:
        kernel, layout = self._kernel(route, like), _layout(like)
        pieces = -(-_scratch_bytes(route, like) // budget)
        return lambda conv: _laid_out(in_tiles(conv, kernel, pieces, layout), layout)

    def is_stock(self, route: str, args: Conv, taken: str) -> bool:
        return route == taken and (route == self.library or _scratch_bytes(route, args) <= _COLUMN_BYTES)

    def ranked(self, routes: list[str], args: Conv) -> list[str]:
        if not args.input.is_cuda or args.transposed:
            return routes
        scratch = _scratch_bytes("native", args)
        # In tiles the native kernel copies three times as much, and with dilation it launches for each bias.
        if scratch > _COLUMN_BYTES or (max(args.dilation) > 1 and args.bias is not None):
            return _put_before(routes, "matmul", "native") if args.groups == 1 else routes
        break_even = _COLUMNS_PER_REWRITE + _COLUMNS_PER_WEIGHT * args.weight.numel()
        is_small = scratch <= break_even * args.input.element_size()
        return _put_before(routes, "native", "transposed_conv") if is_small else routes

    def run_within(self, budget: int, route: str, args: Conv, taken: str) -> Any:
        return None if route in ("float32", "cpu") else self._tiled(budget, route, args)(args)


def is_native_by_flag(conv: Conv) -> bool:
    """Whether the native route does no more than torch with `cudnn_enabled` off: no tiles and no new layout."""
    fits = _scratch_bytes("native", conv) <= _COLUMN_BYTES
    return conv.input.is_cuda and fits and _layout(conv) == torch.contiguous_format


def _put_before(routes: list[str], first: str, second: str) -> list[str]:
    if first not in routes or second not in routes:
        return routes
    return [*routes[: routes.index(second)], first, *routes[routes.index(second) :]]


def _budget(route: str) -> int:
    return _COPY_BYTES if route in _REWRITES else _COLUMN_BYTES


def _scratch_bytes(route: str, conv: Conv) -> int:
    """About how much memory the route needs beside the operands."""
    if route == "matmul":
        elements = scratch_elements(conv)
    elif route == "native":
        pointwise = max(*conv.weight.shape[2:], *conv.stride) == 1 and not conv.transposed
        elements = 0 if pointwise else column_elements(conv) // conv.groups
    else:
        elements = conv.input.numel() + math.prod(conv.output_shape)
    return elements * conv.input.element_size()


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
        return _with_global_flags(Conv(self.input, self.weight, None, *self[4:10]))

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


class ConvolutionBackward(Operation[Gradients]):
    """torch picks the backward kernels afresh, so they have their own routes."""

    functions = ("aten::convolution_backward",)
    ops = tuple(name for name in OPS if name.startswith("conv") and "backward" in name)
    guards = (
        Guard("conv-index-limit", lambda args: _passes_index_limit(args.conv)),
        Guard("conv-sample-limit", lambda args: _sample_passes_index_limit(args.conv)),
        Guard("conv-gradient-rounding", _sums_samples_in_half_precision),
    )
    may_refuse = True

    def __init__(self, function: str, device_type: str) -> None:
        super().__init__(function, device_type)
        self._forward = Convolution(Convolution.functions[0], device_type)

    def make(self, values: Sequence[Any]) -> Gradients:
        args = list(values)
        for position in (4, 5, 6, 8):
            args[position] = _per_dimension(args[position], args[2])
        return Gradients(*args)

    def op(self, args: Gradients) -> str:
        return f"{_op_name(args.conv)}_backward_{'data' if args.wanted[0] else 'weight'}"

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
        return self._forward.is_valid(conv) and list(args.gradient.shape) == conv.output_shape

    def taken(self, args: Gradients) -> str:
        return self._forward.taken(args.conv)

    def accepts(self, route: str, args: Gradients) -> bool:
        if route == "forward_conv":
            return self._forward.accepts(route, args.conv)
        return route == "matmul" or (route == "native" and args.wanted[0]) or super().accepts(route, args)

    def run(self, route: str, args: Gradients, taken: str) -> Any:
        if route in (taken, "float32", "cpu"):
            return super().run(route, args, taken)
        return self.run_within(_budget(route), route, args, taken)

    def run_within(self, budget: int, route: str, args: Gradients, taken: str) -> Any:
        layout = _layout(args.conv)
        if args.wanted[0]:
            if route in (self.library, "float32", "cpu"):  # Tiles would need the library's forward kernels.
                return None
            whole = self._forward.run_within(budget, route, args.mirrored, taken)
            sizes = args.input.shape[2:]
            return _laid_out(kernels.window(whole, [0] * len(sizes), sizes), layout), None, None
        if route != "matmul":
            return None
        weight = bias = None
        if args.wanted[1]:
            pieces = -(-4 * column_elements(args.conv) // budget)
            weight = _laid_out(weight_gradient_in_tiles(args.conv, args.gradient, pieces), layout)
        if args.wanted[2]:
            bias = args.gradient.sum([0, *range(2, args.gradient.dim())])
        return None, weight, bias
