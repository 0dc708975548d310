"""grid_sample and interpolate."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from xcompat.ops import LIBRARY, private
from xcompat.ops.operation import GRID_LIMIT, INDEX_LIMIT, Guard, Operation, Values, spans
from xcompat.ops.route import ELSEWHERE, TORCHS_OWN, Formula
from xcompat.ops.sampling import GRID_SAMPLE, INTERPOLATE

_BILINEAR = _ZEROS = 0
_CUDNN_CHANNEL_LIMIT = 1024


def _is_too_large_to_sample(args: Values) -> bool:
    input, grid = args[:2]
    outputs = grid.numel() // 2 * input.shape[1]
    return bool(input.shape[0] > GRID_LIMIT or max(input.numel(), grid.numel(), outputs) > INDEX_LIMIT)


class GridSample(Operation[Values]):
    overloads = GRID_SAMPLE
    routes = {
        LIBRARY: TORCHS_OWN,
        "native": Formula(lambda *args: getattr(torch, f"grid_sampler_{args[0].dim() - 2}d")(*args)),
        **ELSEWHERE,
    }
    # torch's own kernel is a single fused one too, and has no such limits.
    guards = (Guard("grid-sample-limit", _is_too_large_to_sample),)

    def is_valid(self, args: Values) -> bool:
        input, grid = args[:2]
        return super().is_valid(args) and input.dim() in (4, 5) and input.dtype == grid.dtype

    def taken(self, args: Values) -> str:
        input, _, mode, padding, align_corners = args
        on_cudnn = (
            self.device_type != "cpu"
            and self.library == "cudnn"
            and private.get_flag("cudnn.enabled")
            and (mode, padding, align_corners, input.dim()) == (_BILINEAR, _ZEROS, True, 4)
            and input.dtype != torch.bfloat16
            and input.shape[1] <= _CUDNN_CHANNEL_LIMIT
        )
        return "cudnn" if on_cudnn else "native"


def _largest_plane(args: Values) -> int:
    input, sizes, factors = args[0], args[1], args[-1]
    plane = math.prod(input.shape[2:])
    return int(max(plane, math.prod(sizes) if sizes else plane * math.prod(factors or [1])))


def _is_too_large_to_resize(args: Values) -> bool:
    return bool(math.prod(args[0].shape[:2]) * _largest_plane(args) >= INDEX_LIMIT)


def _resize_in_pieces(args: Values, run: Callable[[Values], Tensor]) -> Tensor:
    input, planes = args[0], max(INDEX_LIMIT // 2 // _largest_plane(args), 1)

    def samples(part: Tensor) -> Tensor:
        pieces = [run((part.narrow(1, *span), *args[1:])) for span in spans(part.shape[1], planes)]
        return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]

    batches = spans(input.shape[0], max(planes // input.shape[1], 1))
    return torch.cat([samples(input.narrow(0, *span)) for span in batches])


class Interpolate(Operation[Values]):
    overloads = INTERPOLATE
    routes = {"native": TORCHS_OWN, **ELSEWHERE}
    guards = (Guard("interpolate-index-limit", _is_too_large_to_resize, _resize_in_pieces),)

    def other_answers(self, args: Values, right: Tensor) -> Iterator[Tensor]:
        """Midway between two pixels, the precision of the kernel's index decides which is nearest."""
        if "nearest" not in self.function:
            return
        image, sizes, centre = args[0], right.shape[2:], 0.5 * ("exact" in self.function)
        factors = args[2] or [new / old for new, old in zip(sizes, image.shape[2:], strict=True)]
        for dtypes in itertools.product((torch.float32, torch.float64), repeat=len(sizes)):
            answer = image
            for axis, (size, factor, dtype) in enumerate(zip(sizes, factors, dtypes, strict=True), 2):
                places = (torch.arange(size, dtype=torch.float64) + centre) * torch.tensor(
                    1 / factor, dtype=dtype
                )
                answer = answer.index_select(axis, places.to(dtype).long().clamp(max=image.shape[axis] - 1))
            yield answer


OPERATIONS = (GridSample, Interpolate)
