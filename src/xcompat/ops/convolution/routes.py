"""The ways to run a convolution. Each works in tiles once its scratch space passes a budget."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from xcompat.ops import LIBRARY, private
from xcompat.ops.convolution import kernels
from xcompat.ops.convolution.as_matmul import column_elements, conv_as_matmul, scratch_elements
from xcompat.ops.convolution.kernels import Conv, RunConv
from xcompat.ops.convolution.phases import transposed_as_forward
from xcompat.ops.convolution.tiles import in_tiles
from xcompat.ops.operation import INDEX_LIMIT, Operation
from xcompat.ops.route import ELSEWHERE, OnTriton, Route

COLUMN_BYTES = 256 << 20
"""What the routes that unfold their input may hold at once."""
COPY_BYTES = 2 << 30
"""Rewrites on the library copy their operands; beyond this they work in tiles."""


def passes_index_limit(conv: Conv) -> bool:
    return conv.largest_operand > INDEX_LIMIT


def sample_passes_index_limit(conv: Conv) -> bool:
    """torch splits a batch for the library by itself."""
    return conv.largest_operand // conv.input.shape[0] > INDEX_LIMIT


def tiles_within_index_limit(conv: Conv) -> int:
    return -(-2 * conv.largest_operand // INDEX_LIMIT)


def memory_format_of(conv: Conv) -> torch.memory_format:
    """The layout of torch's own result, which compiled code asserts."""
    backend = private.conv_backend(*conv[:9])
    if conv.dims > 1:
        return private.conv_memory_format(conv.input, conv.weight, backend)
    # torch makes the input contiguous and the call 2D, so only the weight can put the channels last.
    lifted = conv.weight.unsqueeze(2)
    return private.conv_memory_format(lifted.new_empty(0, 1, 1, 1), lifted, backend)


def laid_out(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    if tensor.dim() == 3 and memory_format == torch.channels_last:
        return laid_out(tensor.unsqueeze(2), memory_format).squeeze(2)
    tensor = tensor.contiguous(memory_format=memory_format)
    # A slice of something larger would keep all of it alive, and may be misaligned.
    return tensor.clone(memory_format=memory_format) if tensor.storage_offset() else tensor


def native_scratch_bytes(conv: Conv) -> int:
    pointwise = max(*conv.weight.shape[2:], *conv.stride) == 1 and not conv.transposed
    return 0 if pointwise else column_elements(conv) // conv.groups * conv.input.element_size()


def is_native_by_flag(conv: Conv) -> bool:
    """Whether the native route does no more than torch with `cudnn_enabled` off: no tiles and no new layout."""
    fits = native_scratch_bytes(conv) <= COLUMN_BYTES
    return conv.input.is_cuda and fits and memory_format_of(conv) == torch.contiguous_format


class Tiled(Route):
    works_in_pieces = True

    def run(self, operation: Operation[Conv], conv: Conv) -> Tensor:
        raise NotImplementedError

    def pieces(self, conv: Conv, budget: int | None) -> float:
        copies = (conv.input.numel() + math.prod(conv.output_shape)) * conv.input.element_size()
        return copies / (budget or COPY_BYTES)

    def kernel(self, operation: Operation[Conv], like: Conv, budget: int | None) -> RunConv:
        pieces, layout = math.ceil(self.pieces(like, budget)), memory_format_of(like)
        return lambda conv: in_tiles(conv, lambda tile: self.run(operation, tile), pieces, layout)


def _without_library(conv: Conv) -> Iterator[str]:
    if not (conv.cudnn_enabled if conv.input.is_cuda else private.onednn_supports(conv.input.dtype)):
        yield "the library is off, or lacks this dtype"


def _on_onednn(conv: Conv) -> Tensor:
    bias = None if conv.bias is None else conv.bias.contiguous()  # oneDNN ignores its strides.
    return torch.mkldnn_convolution(*conv[:2], bias, conv.padding, conv.stride, conv.dilation, conv.groups)


class _OnLibrary(Tiled):
    def objections(self, operation: Operation[Conv], args: Conv) -> Iterator[str]:
        if args.input.is_cuda or args.transposed:
            yield "only torch can choose it"
        yield from _without_library(args)

    def run(self, operation: Operation[Conv], conv: Conv) -> Tensor:
        if not conv.input.is_cuda and not conv.transposed:  # torch leaves oneDNN out for small calls.
            return kernels.as_conv2d(conv, _on_onednn)
        output: Tensor = operation.stock(conv)
        return output


class _Rewritten(Tiled):
    """As another kind of convolution on the library."""

    def __init__(self, rewrite: Callable[[Conv, RunConv], Tensor]) -> None:
        self._rewrite = rewrite

    def objections(self, operation: Operation[Conv], args: Conv) -> Iterator[str]:
        if self._rewrite is kernels.forward_as_transposed and not kernels.fits_transposed(args):
            yield "it needs a stride of 1, one group, and less padding than the kernel's reach"
        yield from _without_library(args)

    def run(self, operation: Operation[Conv], conv: Conv) -> Tensor:
        return self._rewrite(conv, lambda rewritten: _ON_LIBRARY.run(operation, rewritten))


class _OnTriton(OnTriton, Tiled):
    def kernel(self, operation: Operation[Conv], like: Conv, budget: int | None) -> RunConv:
        from xcompat.ops.convolution.triton_kernel import convolve

        pieces, layout = math.ceil(self.pieces(like, budget)), memory_format_of(like)
        forward = functools.partial(convolve, channels_last=layout != torch.contiguous_format)
        run = functools.partial(transposed_as_forward, forward=forward) if like.transposed else forward
        return lambda conv: in_tiles(conv, run, pieces, layout)


class _Native(Tiled):
    def pieces(self, conv: Conv, budget: int | None) -> float:
        return native_scratch_bytes(conv) / (budget or COLUMN_BYTES)

    def fits_whole(self, args: Conv) -> bool:
        return self.pieces(args, None) <= 1

    def run(self, operation: Operation[Conv], conv: Conv) -> Tensor:
        if not conv.input.is_cuda:
            return kernels.native_on_cpu(conv)
        output: Tensor = operation.stock(conv._replace(cudnn_enabled=False))
        return output


class _AsProducts(Tiled):
    def pieces(self, conv: Conv, budget: int | None) -> float:
        return scratch_elements(conv) * conv.input.element_size() / (budget or COLUMN_BYTES)

    def run(self, operation: Operation[Conv], conv: Conv) -> Tensor:
        return conv_as_matmul(conv)


_ON_LIBRARY = _OnLibrary()
ROUTES: dict[str, Route] = {
    LIBRARY: _ON_LIBRARY,
    "conv2d_slices": _Rewritten(kernels.conv3d_as_conv2d),
    "transposed_conv": _Rewritten(kernels.forward_as_transposed),
    "forward_conv": _Rewritten(
        lambda conv, run: transposed_as_forward(conv, run) if conv.transposed else run(conv)
    ),
    "triton": _OnTriton(),
    "native": _Native(),
    "matmul": _AsProducts(),
    **ELSEWHERE,
}
