"""Sampling as sums over all pixels, each weighted by its nearness."""

from typing import Any

import torch
from torch import Tensor


def _nearness(places: Tensor, size: int) -> Tensor:
    return (1 - (places[..., None] - torch.arange(size)).abs()).clamp(min=0)


def _resized(args: Any) -> Tensor:
    image, factors, is_bilinear = args[0], args[-1], len(args) == 4
    if not factors or (is_bilinear and args[2]):
        raise NotImplementedError
    weights = []
    for size, factor in zip(image.shape[2:], factors, strict=True):
        steps = torch.arange(int(size * factor), dtype=image.dtype)
        places = (steps + 0.5) / factor - 0.5 if is_bilinear else (steps / factor).floor()
        weights.append(_nearness(places.clamp(0, size - 1), size))
    output: Tensor = weights[0] @ image @ weights[1].T
    return output


def _sampled(args: Any) -> Tensor:
    image, grid, mode, padding, align_corners = args
    if mode or padding or image.dim() != 4:
        raise NotImplementedError
    rows, columns = (
        _nearness((grid[..., axis] * (size - align_corners) + size - 1) / 2, size)
        for axis, size in zip((1, 0), image.shape[2:], strict=True)
    )
    return torch.einsum("nijh,nchw,nijw->ncij", rows, image, columns)


REFERENCES = {
    "aten::upsample_nearest2d.vec": _resized,
    "aten::upsample_bilinear2d.vec": _resized,
    "aten::grid_sampler": _sampled,
}
