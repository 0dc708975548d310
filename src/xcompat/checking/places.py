"""Which module of the app's model is making a call."""

import itertools
import sys
import weakref
from collections.abc import Iterator

import torch
from torch.nn import Module

from xcompat.ops import private

_REMEMBERED_NODES = 200_000


def _running_modules() -> Iterator[Module]:
    """The innermost first. Hooks would change the paths that torch takes, so this reads the stack."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name in ("_call_impl", "forward", "decode", "encode") and frame.f_code.co_argcount:
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(owner, Module):
                yield owner
        frame = frame.f_back


def _path(modules: list[Module]) -> str:
    """`modules` begin with the outermost."""
    names = [type(modules[0]).__name__]
    for parent, child in itertools.pairwise(modules):
        found = (name for name, each in parent.named_modules() if each is child)
        names.append(next(found, type(child).__name__))
    return ".".join(filter(None, names))


class Places:
    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()
        self._of_nodes: dict[int, str] = {}

    def here(self) -> str:
        """In a backward pass, the module whose forward pass it belongs to."""
        innermost = next(_running_modules(), None)
        if innermost is None:
            return self._of_nodes.get(private.running_node(), "")
        if type(innermost).__hash__ is None:  # A dataclass.
            return _path([*_running_modules()][::-1])
        if innermost not in self._paths:
            self._paths[innermost] = _path([*_running_modules()][::-1])
        return self._paths[innermost]

    def remember_for_backward(self, args: tuple[object, ...]) -> None:
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in args):
            if len(self._of_nodes) > _REMEMBERED_NODES:
                self._of_nodes.clear()
            self._of_nodes.setdefault(private.latest_node(), self.here())
