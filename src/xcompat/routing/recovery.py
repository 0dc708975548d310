"""Run one route, and get past a full card. Only calls that have already failed come here."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from xcompat import failures
from xcompat.ops.launches import raise_pending_error
from xcompat.ops.memory import card_is_full
from xcompat.ops.operation import Operation
from xcompat.ops.route import tensors_in

_SHRINKING_BUDGETS = (128 << 20, 16 << 20, 2 << 20)
BUGS = (AttributeError, NameError, TypeError)
"""What a slip in our code raises, or a private function of torch that has changed."""


class Setback(NamedTuple):
    """Returned in place of a result when another route may still succeed."""

    error: Exception
    lacks_memory: bool


def may_retry(error: RuntimeError, device: torch.device) -> bool:
    if failures.classify(str(error)) not in ("memory", "missing", "refusal"):
        return False
    if device.type != "cuda":
        return True
    try:
        if torch.cuda.is_current_stream_capturing():
            return False
        torch.cuda.synchronize(device)  # Raises if the failure has killed the context.
    except RuntimeError:
        return False
    return True


def _lacks_memory(error: RuntimeError, args: Any, device: torch.device) -> bool:
    if device.type != "cuda":
        return failures.classify(str(error)) == "memory"
    operands = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(args))
    return isinstance(error, torch.cuda.OutOfMemoryError) or card_is_full(device, 4 * operands)


def _tried(action: Callable[[], Any], lead: torch.Tensor, args: Any) -> Any:
    device = lead.device
    raise_pending_error(lead)  # An earlier op's failure must not pass for this one's, and be retried away.
    try:
        result = action()
        raise_pending_error(lead)
        return result
    except RuntimeError as error:
        if not may_retry(error, device):
            raise
        error.__traceback__ = None  # Its frames hold the tensors that the next try needs room for.
        failure = error
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return Setback(failure, _lacks_memory(failure, args, device))


def attempt(operation: Operation[Any], route: str, args: Any, taken: str, is_stock: bool) -> Any:
    """The route's result, made in pieces if memory is short, or a Setback."""

    def within(budget: int | None) -> Callable[[], Any]:
        return partial(
            operation.without_autocast, lambda cast: operation.run(route, cast, taken, budget), args
        )

    lead = operation.lead(args)
    whole = partial(operation.stock, args) if is_stock else within(None)
    try:
        outcome = _tried(whole, lead, args)
    except BUGS as error:
        if is_stock:
            raise
        return Setback(error.with_traceback(None), False)
    if isinstance(outcome, Setback) and lead.is_cuda:
        outcome = _tried(whole, lead, args)  # The cached blocks are released now.
    for budget in _SHRINKING_BUDGETS:
        if isinstance(outcome, Setback) and outcome.lacks_memory and operation.route(route).works_in_pieces:
            outcome = _tried(within(budget), lead, args)
    return outcome


def final_error(setbacks: list[Setback], device: torch.device) -> Exception:
    """What the app sees when no route could run the call."""
    short = [setback.error for setback in setbacks if setback.lacks_memory]
    honest = [error for error in short if isinstance(error, torch.cuda.OutOfMemoryError)]
    if honest or not short:
        # A copy: the router's frame holds the original, and that cycle would keep the app's tensors alive.
        return copy.copy(honest[0] if honest else setbacks[0].error)
    where = device.type.upper()
    return torch.cuda.OutOfMemoryError(
        f"{where} out of memory. No route fits: {failures.first_line(short[0])}"
    )
