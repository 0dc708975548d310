"""A route is one way to run an op. It states its objections to a call, and makes a kernel for those that it takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from xcompat import failures

Run = Callable[[Any], Any]
"""Takes an op's arguments as one tuple."""
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, (list, tuple)):
        items = [map_tensors(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


class Route:
    """`operation` is the `Operation` that has the route, and `args` are in that one's form."""

    works_in_pieces = False
    """Whether `kernel` can keep to a budget."""

    def objections(self, operation: Any, args: Any) -> Iterable[str]:
        """Why it cannot run a call for which torch would take another route."""
        return ()

    def objections_in_probe(self, operation: Any, args: Any) -> Iterable[str]:
        """No app has changed a flag there, so torch's own checks can be asked."""
        return self.objections(operation, args)

    def fits_whole(self, args: Any) -> bool:
        """False if torch's own use of this route would take too much memory."""
        return True

    def kernel(self, operation: Any, like: Any, budget: int | None) -> Run:
        """For calls with the metadata of `like`, with about `budget` bytes of scratch space if that is given."""
        raise NotImplementedError


class Formula(Route):
    """A function of the op's arguments that takes every valid call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def kernel(self, operation: Any, like: Any, budget: int | None) -> Run:
        return lambda args: self._function(*args)


@functools.cache
def _triton_absence(device: torch.device) -> str | None:
    try:
        from xcompat.ops.triton_launch import tiles_on

        tiles_on(device)
    except Exception as error:  # It is not installed, lacks a C compiler, or does not know the card.
        return f"Triton does not start: {failures.first_line(error)}"
    return None


class OnTriton(Route):
    """Triton itself is imported only once such a route is considered."""

    def objections(self, operation: Any, args: Any) -> Iterator[str]:
        if args[0].dtype not in (torch.float32, torch.float16, torch.bfloat16):
            yield "it takes only float32, float16 and bfloat16"
        elif absence := _triton_absence(args[0].device):
            yield absence


class _TorchsOwn(Route):
    def objections(self, operation: Any, args: Any) -> Iterator[str]:
        yield "only torch can choose it"


class _InFloat32(Route):
    def objections(self, operation: Any, args: Any) -> Iterator[str]:
        if args[0].dtype not in _WIDER:
            yield "the call is not in half precision"

    def _moved(self, tensor: Tensor) -> Tensor:
        return widened(tensor)

    def kernel(self, operation: Any, like: Any, budget: int | None) -> Run:
        home, narrow = like[0].device, like[0].dtype

        def back(tensor: Tensor) -> Tensor:
            if narrow in _WIDER and tensor.dtype in _WIDER.values():
                real = torch.float16 if narrow.is_complex else narrow
                tensor = tensor.to(torch.complex32 if tensor.is_complex() else real)
            return tensor.to(home)

        return lambda args: map_tensors(back, operation.enter(operation.make(map_tensors(self._moved, args))))


class _OnCpu(_InFloat32):
    def objections(self, operation: Any, args: Any) -> Iterator[str]:
        return iter(())

    def _moved(self, tensor: Tensor) -> Tensor:
        return widened(tensor.cpu())


TORCHS_OWN = _TorchsOwn()
ELSEWHERE: dict[str, Route] = {"float32": _InFloat32(), "cpu": _OnCpu()}
"""The last resorts."""
