"""Selections by Python's own sorting."""

from typing import Any

import torch
from torch import Tensor


def _top(args: Any) -> tuple[Tensor, Tensor]:
    scores, count, axis, largest = args[:4]
    rows = scores.movedim(axis, -1)
    lists = rows.reshape(-1, rows.shape[-1]).tolist()
    best = [sorted(range(len(row)), key=row.__getitem__, reverse=largest)[:count] for row in lists]
    indices = torch.tensor(best).view(*rows.shape[:-1], count).movedim(-1, axis)
    return scores.gather(axis, indices), indices


def _suppression(args: Any) -> Tensor:
    boxes, scores, threshold = args[0].tolist(), args[1].tolist(), args[2]

    def area(left: float, top: float, right: float, bottom: float) -> float:
        return max(right - left, 0) * max(bottom - top, 0)

    def overlaps(one: list[float], other: list[float]) -> bool:
        shared = area(*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:]))
        return bool(shared > threshold * (area(*one) + area(*other) - shared))

    kept: list[int] = []
    for index in sorted(range(len(boxes)), key=lambda each: -scores[each]):
        if not any(overlaps(boxes[index], boxes[earlier]) for earlier in kept):
            kept.append(index)
    return torch.tensor(kept)


REFERENCES = {"aten::topk": _top, "torchvision::nms": _suppression}
