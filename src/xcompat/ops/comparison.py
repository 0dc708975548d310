"""Judge a real call's result against float64 on the CPU: whole if it is small, and else by slices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from xcompat.calls import Call
from xcompat.ops import private, tolerance
from xcompat.ops.operation import Operation, dtype_name
from xcompat.ops.route import REAL, TO_FLOAT64, map_values, tensors_in

WHOLE_ELEMENTS, SLICE_ELEMENTS = 1 << 20, 1 << 17
_LARGEST_UNSLICED = 1 << 25
_NUDGES_PER_TOLERANCE, _SPREADS_ALLOWED = 8, 4
_JUDGED_TYPES = (*TO_FLOAT64, torch.float64, torch.complex128)

Pick = Callable[[int, Tensor], Tensor | None]
"""Takes an output's number and the whole of it. Gives the part that a slice of the call makes, if any."""


class Comparison(NamedTuple):
    verdict: Literal["right", "wrong", "overflow", "unchecked"]
    error: float = 0.0
    """Relative to the largest right value; infinite for NaN."""
    reason: str = ""
    """Why it is unchecked."""
    is_blank: bool = False
    """The right result is all zeros, which many a faulty kernel gives too."""


def _elements(value: Any) -> int:
    return sum(each.numel() for each in tensors_in(value))


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _copied(value: Any, types: dict[torch.dtype, torch.dtype]) -> Any:
    if isinstance(value, Tensor):
        fp8 = value.is_floating_point() and value.element_size() == 1 and bool(types)
        return (
            value.detach()
            .to("cpu", copy=True)
            .to(torch.float64 if fp8 else types.get(value.dtype, value.dtype))
            .contiguous()
        )
    if isinstance(value, torch.dtype):
        return types.get(value, value)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def on_cpu(operation: Operation[Any], args: Any, types: dict[torch.dtype, torch.dtype] = TO_FLOAT64) -> Any:
    return operation.make(map_values(lambda value: _copied(value, types), operation.spelled_out(args)))


def _answer(operation: Operation[Any], args: Any) -> list[Any]:
    """On copies of what the op writes, so that `args` serve again."""
    written = operation.written(args)
    fresh = operation.make(
        [
            map_values(lambda value: _copied(value, {}), each) if at in written else each
            for at, each in enumerate(args)
        ]
    )
    return list(operation.comparable(args, operation.results(fresh, operation.exact(fresh))))


def slices(
    operation: Operation[Any], args: Any, outputs: list[Any], spot: tuple[int, ...] | None
) -> Iterator[tuple[Any, Pick]]:
    """The first, a middle and the last part of the call, or else the one at `spot` of the first output."""
    axes = operation.axes(args)
    if axes is None or not axes.lengths:
        return

    def cost(sizes: dict[str, int]) -> int:
        cuts = {label: (0, size) for label, size in sizes.items()}
        parts = [axes.cut(each, axes.of_output(index), cuts) for index, each in enumerate(outputs)]
        return _elements([axes.piece(args, cuts), parts])

    sizes = dict(axes.lengths)
    while (total := cost(sizes)) > SLICE_ELEMENTS:
        # A slice keeps some rows even where the operands that cannot be cut outweigh them.
        halved = (
            sizes | {label: size // 2}
            for label, size in sorted(sizes.items(), key=lambda each: -each[1])
            if size > 1
        )
        smaller = next(
            (each for each in halved if max(sizes.values()) > 16 or cost(each) < 0.8 * total), None
        )
        if smaller is None:
            break
        sizes = smaller
    first = axes.of_output(0)
    for share in (0.0, 0.5, 1.0) if spot is None else (0.0,):
        starts = {label: int(share * (axes.lengths[label] - size)) for label, size in sizes.items()}
        for place, extent, label in zip(
            reversed(spot or ()), reversed(outputs[0].shape if spot else ()), reversed(first), strict=False
        ):
            if label in sizes:
                starts[label] = min(place * axes.lengths[label] // extent, axes.lengths[label] - sizes[label])
        cuts = {label: (starts[label], size) for label, size in sizes.items() if size < axes.lengths[label]}

        def pick(index: int, whole: Tensor, cuts: Any = cuts) -> Tensor | None:
            labels = axes.of_output(index)
            return axes.cut(whole, labels, cuts) if cuts.keys() <= set(labels) else None

        yield operation.make(axes.piece(args, cuts)), pick


def _nudged(operation: Operation[Any], wide: Any, amount: float, breaks_ties: bool) -> Iterator[list[Any]]:
    """The answers for operands a rounding away. Opposite nudges break each tie in two ways."""
    for seed, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        generator = torch.Generator().manual_seed(seed)

        def nudge(value: Any, sign: int = sign, generator: torch.Generator = generator) -> Any:
            if isinstance(value, Tensor) and _is_inexact(value):
                noise = torch.randn(value.shape, dtype=torch.float64, generator=generator) * (sign * amount)
                return value * (1 + noise) + noise * (1e-200 * breaks_ties)
            return value * (1 + sign * 1e-7) if isinstance(value, float) else value

        try:
            yield _answer(operation, operation.make(map_values(nudge, wide)))
        except RuntimeError:  # A probability, say, has left its range.
            continue


def _largest(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).max)


def _plain_error(got: Tensor, right: Tensor) -> float:
    """Settles nearly every call in few ops, each of which waits for all threads of a CPU that may be busy."""
    if not _is_inexact(got):
        return math.inf
    scale = float(torch.linalg.vector_norm(right, math.inf))
    return (
        float(torch.dist(got.to(right.dtype), right, math.inf)) / scale
        if 0 < scale < _largest(got.dtype)
        else math.inf
    )


class _Judge:
    """For one slice. A result is right if operands a rounding away could have given it."""

    def __init__(self, operation: Operation[Any], args: Any, got: list[Any], allowed: float) -> None:
        self._operation, self._args, self._allowed = operation, args, allowed
        self._wide = on_cpu(operation, args)
        self._right = _answer(operation, self._wide)
        self._got = list(operation.comparable(self._wide, [_copied(each, {}) for each in got]))

    def _gaps(self, got: Tensor, right: Tensor) -> tuple[Tensor, float]:
        if not _is_inexact(got):
            return (got != right).double(), 1.0
        fits = right.abs() < 0.99 * _largest(got.dtype)
        gaps = (got.to(right.dtype) - right).abs().nan_to_num(math.inf, math.inf).where(fits, 0)
        gaps = (gaps - torch.finfo(got.dtype).tiny).clamp(min=0)
        return gaps, float(right.abs().where(fits, 0).max())

    def _is_rounding(self, index: int, gaps: Tensor, scale: float) -> bool:
        got, right = self._got[index], self._right[index]
        if not _is_inexact(got) and not all(each.isfinite().all() for each in tensors_in(self._wide)):
            return True  # Neither an order nor an integer is defined for NaN.
        for other in self._operation.other_answers(self._wide, right) if index == 0 else ():
            gaps = gaps.minimum(self._gaps(got, other)[0])
        others = _nudged(
            self._operation, self._wide, self._allowed / _NUDGES_PER_TOLERANCE, not _is_inexact(got)
        )
        near = [each[index] for each in others if each[index].shape == right.shape] or [right]
        if not _is_inexact(got):
            unsettled = torch.stack([each != right for each in near]).any(0)
            if gaps.where(~unsettled, 0).sum() <= unsettled.sum() / 4:
                return True
        else:
            spread = torch.stack([(each - right).abs().nan_to_num(0, 0) for each in near]).amax(0)
            if (gaps <= self._allowed * scale + _SPREADS_ALLOWED * (spread + spread.median())).all():
                return True
        if not self._operation.lead(self._args).is_cuda or gaps.isinf().any():
            return False
        try:  # Where the CPU rounds alike in this dtype, that is how torch means the op.
            alike = _answer(self._operation, on_cpu(self._operation, self._args, {}))[index]
        except RuntimeError:
            return False
        return bool(self._gaps(got, _copied(alike, TO_FLOAT64))[0].max() <= self._allowed * scale)

    def verdict(self) -> Comparison:
        worst, overflows, may_be_blank = 0.0, False, True
        for index, (got, right) in enumerate(zip(self._got, self._right, strict=False)):
            if not (isinstance(got, Tensor) and isinstance(right, Tensor) and right.numel()):
                continue
            if got.shape != right.shape:
                return Comparison("unchecked", reason="the CPU's result has another shape")
            if (error := _plain_error(got, right)) <= self._allowed:
                worst = max(worst, error)
                may_be_blank &= index > 0  # Zeros have no plain error.
                continue
            gaps, scale = self._gaps(got, right)
            gap = float(gaps.max())
            if gap > self._allowed * scale * _is_inexact(got) and not self._is_rounding(index, gaps, scale):
                # Squares of such operands pass even float32, in which kernels sum.
                huge = math.isinf(gap) and any(
                    each.numel() and 1e18 < each.abs().max() < 1e38
                    for each in tensors_in(self._wide)
                    if _is_inexact(each)
                )
                # Near the dtype's limit a partial sum may pass it, as it does under a gradient scaler.
                huge |= math.isinf(gap) and scale > _largest(got.dtype) / 8 and not got.isnan().any()
                return Comparison("overflow" if huge else "wrong", gap / (scale or 1))
            worst = max(worst, gap / (scale or 1))
            overflows |= _is_inexact(got) and bool((right.isfinite() & ~got.to(right.dtype).isfinite()).any())
        is_blank = may_be_blank and not any(each.any() for each in tensors_in(self._right[:1]))
        return Comparison("overflow" if overflows else "right", worst, is_blank=is_blank)


def compare(
    operation: Operation[Any], args: Any, outputs: list[Any], spot: tuple[int, ...] | None = None
) -> Comparison:
    """`args` are as they were before the call, and `outputs` are from `operation.results`."""
    if reason := operation.why_incomparable(args):
        return Comparison("unchecked", reason=reason)
    outputs = operation.meaningful(args, outputs)
    if any(each.dtype not in _JUDGED_TYPES for each in tensors_in(outputs) if _is_inexact(each)):
        return Comparison("unchecked", reason="its result has 8 bits")
    lead = operation.lead(args)
    kinds = [each.dtype for each in tensors_in([args, outputs]) if _is_inexact(each)]
    kinds += operation.inner_dtypes(args)
    allowed = max(
        (
            tolerance(
                Call(operation.op(args), "", dtype_name(REAL.get(each, each)), {}, device=str(lead.device))
            )
            for each in kinds
        ),
        default=0,
    )
    size = _elements([args, outputs])
    whole: tuple[Any, Pick] = args, lambda _, output: output
    with torch.no_grad(), private.no_autocast():
        parts = list(operation.slices(args, outputs, spot)) if size > WHOLE_ELEMENTS else []
        verdicts = []
        for piece, pick in parts or [whole]:
            if _elements(piece) > _LARGEST_UNSLICED * (8 if parts else 1) or (
                not parts and size > 2 * _LARGEST_UNSLICED
            ):
                return Comparison("unchecked", reason="it is too large")
            got = [
                pick(index, each) if isinstance(each, Tensor) else None for index, each in enumerate(outputs)
            ]
            try:
                verdicts.append(_Judge(operation, piece, got, allowed).verdict())
            except private.FAILURES:
                return Comparison("unchecked", reason="the CPU has no float64 form of it")
            if verdicts[-1].verdict != "right":
                return verdicts[-1]
    return max(verdicts)
