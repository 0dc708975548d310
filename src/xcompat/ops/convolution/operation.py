"""Convolutions and transposed convolutions in 1 to 3 dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from xcompat.ops import private
from xcompat.ops.convolution import CONVOLUTION
from xcompat.ops.convolution.backward import ConvolutionBackward
from xcompat.ops.convolution.kernels import Conv, RunConv
from xcompat.ops.convolution.routes import (
    COLUMN_BYTES,
    ROUTES,
    laid_out,
    memory_format_of,
    native_scratch_bytes,
    passes_index_limit,
    sample_passes_index_limit,
    tiles_within_index_limit,
)
from xcompat.ops.convolution.tiles import cut, in_tiles, piece_for
from xcompat.ops.operation import Guard, Operation

if TYPE_CHECKING:
    from xcompat.ops.axes import Axes
    from xcompat.ops.comparison import Pick

_POSITIONS_CHECKED = 256
_COLUMNS_PER_REWRITE, _COLUMNS_PER_WEIGHT = 16 << 20, 4
"""An H100 unfolds this many elements in the time that a rewrite takes to start, and to flip one weight."""
_FEWEST_TRITON_CHANNELS = 8
_LIBRARY_BACKENDS = ("Cudnn", "Miopen", "Mkldnn", "???")  # torch has no name for oneDNN's transposed one.


def _in_indexable_tiles(conv: Conv, run: RunConv) -> Tensor:
    return in_tiles(conv, run, tiles_within_index_limit(conv), memory_format_of(conv))


def _put_before(routes: list[str], first: str, second: str) -> list[str]:
    if first not in routes or second not in routes:
        return routes
    return [*routes[: routes.index(second)], first, *routes[routes.index(second) :]]


class Convolution(Operation[Conv]):
    overloads = CONVOLUTION
    routes = ROUTES
    guards = (
        Guard("conv-index-limit", passes_index_limit, _in_indexable_tiles),
        Guard("conv-sample-limit", sample_passes_index_limit, _in_indexable_tiles),
    )
    ambient = ("benchmark", "deterministic", "cudnn_enabled", "allow_tf32")

    def make(self, values: Sequence[Any]) -> Conv:
        return Conv(*values).per_dimension()

    def key(self, input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Hashable:
        geometry = (*rest[0], *rest[1], *rest[2], *rest[4], rest[3], rest[5], rest[6], rest[8])
        types = input.dtype, weight.dtype, None if bias is None else (bias.dtype, bias.shape)
        return input.shape, weight.shape, input.stride(), weight.stride(), types, input.get_device(), geometry

    def enter(self, args: Conv) -> Any:
        rest = (
            (args.output_padding, args.groups, args.dilation)
            if args.transposed
            else (args.dilation, args.groups)
        )
        return getattr(torch.nn.functional, args.op)(*args[:5], *rest)

    def with_current_flags(self, args: Conv) -> Conv:
        return Conv._make((*args[:9], *private.convolution_flags()))

    def op(self, args: Conv) -> str:
        return args.op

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

    def ranked(self, routes: list[str], args: Conv) -> list[str]:
        if not args.input.is_cuda:
            return routes
        scratch = native_scratch_bytes(args)
        # The native kernel unfolds nothing for a pointwise call, and a depthwise one would leave our tiles empty.
        if not scratch or (args.groups > 1 and args.weight.shape[1] < _FEWEST_TRITON_CHANNELS):
            routes = _put_before(routes, "native", "triton")
        elif "triton" in routes:
            routes = _put_before(routes, "triton", "native")
        if args.transposed:
            return routes
        # In tiles the native kernel copies three times as much, and with dilation it launches for each bias.
        if scratch > COLUMN_BYTES or (max(args.dilation) > 1 and args.bias is not None):
            return _put_before(routes, "matmul", "native") if args.groups == 1 else routes
        break_even = _COLUMNS_PER_REWRITE + _COLUMNS_PER_WEIGHT * args.weight.numel()
        is_small = scratch <= break_even * args.input.element_size()
        return _put_before(routes, "native", "transposed_conv") if is_small else routes

    def axes(self, args: Conv) -> Axes:
        from xcompat.ops.axes import labelled

        plane, filters = "." * args.dims, ".b" if args.transposed else "b."
        grouped = {"input": f"ab{plane}", "weight": f"b.{plane}", "groups": "b"}
        labels = grouped if args.groups > 1 else {"input": f"a.{plane}", "weight": filters + plane}
        return labelled(self.named(args), {**labels, "bias": "b"}, f"ab{plane}")

    def slices(
        self, args: Conv, outputs: list[Any], spot: tuple[int, ...] | None
    ) -> Iterator[tuple[Conv, Pick]]:
        """One sample can be far too large, so the slices are taken from tiles."""
        batch, _, *sizes = outputs[0].shape
        extents = [min(size, round(_POSITIONS_CHECKED ** (1 / args.dims))) for size in sizes]
        for number in range(3 if spot is None else 1):
            places = spot[2:] if spot else [(size - 1) * number // 2 for size in sizes]
            box = zip(places, extents, sizes, strict=True)
            tile = (
                (spot[0] if spot else (batch - 1) * number // 2, 1),
                *((min(place, size - extent), extent) for place, extent, size in box),
            )
            piece, found = piece_for(args, tile)
            if any(
                start or size != whole
                for (start, size), whole in zip(found[1:], piece.output_shape[2:], strict=True)
            ):
                piece, tile = (
                    args._replace(input=args.input.narrow(0, *tile[0])),
                    (tile[0], *((0, size) for size in sizes)),
                )
            part = cut(outputs[0], tile)
            inner = list(super().slices(piece, [part], spot and (0, spot[1], *[0] * args.dims)))
            smaller, pick = inner[number] if inner else (piece, lambda _, whole: whole)
            yield smaller, lambda index, _, pick=pick, part=part: pick(index, part)  # type: ignore[misc]

    def layout(self, like: Conv, taken: str) -> Callable[[Tensor], Tensor]:
        return functools.partial(laid_out, memory_format=memory_format_of(like))


OPERATIONS = (Convolution, ConvolutionBackward)
