"""What all tripwires share: taking a function's place, tripping, and giving the place back."""

from __future__ import annotations

import functools
import pkgutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function

from xcompat.routing import private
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


class Tripwires(ABC):
    names: ClassVar[tuple[str, ...]]

    def __init__(self, router: Router, register_kernel: Callable[[], None]) -> None:
        self._router, self._register_kernel = router, register_kernel
        self._tripped, self._tripping = False, threading.Lock()
        self._aliases: dict[str, _Alias] = {}
        self._unregister: list[Callable[[], object]] = []
        for name in self.names:
            original = getattr(F, name)
            alias = self._aliases[name] = _Alias(self._stand_in(original))
            functools.update_wrapper(alias, original)
            self._unregister.append(private.alias_in_torchscript(alias, name))
            setattr(F, name, alias)

    @abstractmethod
    def _stand_in(self, original: private.Kernel) -> private.Kernel:
        """It runs for every call with cold caches, where each fact that it reads costs about a microsecond."""

    def trip(self) -> None:
        with self._tripping:  # No thread may go on before the kernel is in place.
            if not self._tripped:
                self._register_kernel()
                self._tripped = True

    def remove(self) -> None:
        """Someone who has wrapped a tripwire keeps it, but from now on it only passes calls through."""
        self._tripped = True
        self._restore_names()
        while self._unregister:
            self._unregister.pop()()

    def _restore_names(self) -> None:
        for name, alias in self._aliases.items():
            if getattr(F, name) is alias:
                setattr(F, name, alias.__wrapped__)

    def _is_ours(self, *operands: Any) -> bool:
        """Whether a call can be judged from here. If it needs the dispatcher's kernel, that is now in place."""
        tensors = [each for each in operands if isinstance(each, Tensor)]
        if has_torch_function(tensors) or not all(map(private.has_memory, tensors)):
            self.trip()
            # A subclass or a mode may compare functions by identity.
            if not any(map(private.is_traced, tensors)):
                self._restore_names()
        if self._tripped or not isinstance(operands[0], Tensor):
            return False
        if operands[0].device.type != self._router.operation.device_type:
            return False
        if private.is_transformed() or any(each.is_nested for each in tensors):
            self.trip()
        return not self._tripped


def remember(briefs: set[Hashable], brief: Hashable) -> None:
    if len(briefs) > REMEMBERED_SIGNATURES:
        briefs.clear()
    if brief is not None:
        briefs.add(brief)
