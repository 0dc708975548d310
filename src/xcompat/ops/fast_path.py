"""What all lanes share: taking a function's place, remembering calls, and giving the place back."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function

from xcompat.ops import private
from xcompat.routing.router import REMEMBERED_SIGNATURES, Router


class _Alias(functools.partial[Any]):
    """Equal to torch's function, so that tables keyed by either one find both."""

    __wrapped__: Any
    __name__: str

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __get__(self, *_: object) -> _Alias:
        return self  # Like a builtin, it does not bind as a method.

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"torch.nn.functional:{self.__name__}",)


class Lanes(ABC):
    names: ClassVar[tuple[str, ...]]

    def __init__(self, router: Router) -> None:
        self._router, self._is_open = router, True
        self._lanes: dict[Hashable, Any] = {}
        self._aliases: dict[str, _Alias] = {}
        self._unregister: list[Callable[[], object]] = []
        for name in self.names:
            original = getattr(F, name)
            if inspect.isbuiltin(original):  # A lane would skip the app's own replacement.
                stand_in = functools.update_wrapper(self._stand_in(original), original)
                alias = self._aliases[name] = _Alias(stand_in)
                functools.update_wrapper(alias, original)
                self._unregister.append(private.alias_in_torchscript(alias, name))
                setattr(F, name, alias)

    @abstractmethod
    def _stand_in(self, original: private.Kernel) -> private.Kernel:
        """It runs for every call with cold caches, where each fact that it reads costs half a microsecond."""

    def remove(self) -> None:
        """Someone who has wrapped a stand-in keeps it, but from now on it only passes calls through."""
        self._is_open = False
        self._lanes.clear()
        self._restore_names()
        while self._unregister:
            self._unregister.pop()()

    def _remember(self, brief: Hashable, lane: Any) -> None:
        if len(self._lanes) > REMEMBERED_SIGNATURES:
            self._lanes.clear()
        if self._is_open:
            self._lanes[brief] = lane

    def _make_way(self, *operands: Any) -> None:
        """A tensor subclass or a function mode may compare functions by identity."""
        tensors = [each for each in operands if isinstance(each, Tensor)]
        if has_torch_function(tensors) and not any(map(private.is_traced, tensors)):
            self._restore_names()

    def _restore_names(self) -> None:
        for name, alias in self._aliases.items():
            if getattr(F, name) is alias:
                setattr(F, name, alias.__wrapped__)
