"""Turn a result or an error into a status."""

import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from xcompat import failures
from xcompat.calls import Call
from xcompat.ops import family_of, tolerance
from xcompat.ops.memory import card_is_full
from xcompat.probing.supervisor import AnyReply

_ELEMENTS_AT_ONCE = 1 << 25
_SMALLEST_SCALE = 0.1
"""Operands are of size 1, so a result that is all zeros is judged on this scale."""


def _aligned_pairs(actual: Tensor, expected: Tensor, repeats: int) -> Iterator[tuple[Tensor, Tensor]]:
    """A repeated call's result either repeats the small call's, or adds up `repeats` of them."""
    longer = [axis for axis, size in enumerate(expected.shape) if actual.shape[axis] != size]
    if repeats > 1 and longer and actual.shape[longer[0]] == repeats * expected.shape[longer[0]]:
        copies = actual.unflatten(longer[0], (repeats, -1)).movedim(longer[0], 0)
        on_device = expected.to(actual.device)
        for block in copies.split(max(_ELEMENTS_AT_ONCE // expected.numel(), 1)):
            yield block, on_device.expand(len(block), *expected.shape)
    else:
        yield actual, expected * repeats if repeats > 1 else expected


def difference(actual: Tensor | None, expected: Tensor, repeats: int = 1) -> float:
    """Relative to the largest right value; infinite for NaN, another shape or no result."""
    if actual is None or actual.dim() != expected.dim():
        return math.inf
    worst = 0.0
    for got, right in _aligned_pairs(actual.detach(), expected, repeats):
        if got.shape != right.shape:
            return math.inf
        if not right.numel():
            continue
        got = got.to(right.device).to(right.dtype)
        if not (right.is_floating_point() or right.is_complex()):
            gap = 0.0 if torch.equal(got, right) else 1.0
        else:
            gap = float((got - right).abs().max()) / max(float(right.abs().max()), _SMALLEST_SCALE)
        worst = max(worst, math.inf if math.isnan(gap) else gap)
    return worst


def allowance(call: Call, expected: Tensor) -> float:
    """The largest `difference` of a right result. No slack lets zeros, or half of the values, pass for one."""
    usual, slack = tolerance(call), family_of(call.op).slack(call)
    if slack == 1 or not expected.numel():
        return usual
    largest = float(expected.abs().max())
    return max(usual, min(usual * slack, largest / max(largest, _SMALLEST_SCALE) / 2))


def _context_is_dead(device: str) -> bool:
    try:
        if device != "cpu":
            torch.cuda.synchronize(device)
            (torch.ones(1, device=device) + 1).cpu()
    except torch.cuda.OutOfMemoryError:
        return False
    except RuntimeError:
        return True
    return False


def verdict_on(error: Exception, device: str, reply: type[AnyReply]) -> AnyReply:
    kind, detail = failures.classify(str(error)), failures.first_line(error)
    if kind == "dead" or _context_is_dead(device):
        return reply("error", detail, context_lost=True)
    busy = re.search("busy or unavailable|devices? (is|are) unavailable", detail)
    if kind == "memory" or isinstance(error, MemoryError) or busy:
        is_a_librarys = kind == "memory" and not isinstance(error, torch.cuda.OutOfMemoryError)
        had_room = is_a_librarys and device != "cpu" and not card_is_full(torch.device(device))
        return reply("inconclusive", detail, had_room=had_room)
    if device != "cpu" and kind in ("refusal", "missing") and card_is_full(torch.device(device)):
        return reply("inconclusive", f"the card is nearly full: {detail}")
    return reply("unsupported" if kind == "dtype" else "error", detail)
