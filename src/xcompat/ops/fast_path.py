"""Fast paths in torch.nn.functional, for calls whose route is settled.

A Python kernel in the dispatcher costs a model that is bound by launches about a tenth of its time. A fast path
keeps a lane for each kind of call, which repeats what the router did with an equal one. It decides nothing: new
calls, failed calls and calls by any other name reach the router. So do calls under a dispatch mode, since
selective checkpointing needs the same ops each time.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch.nn.functional as F

from xcompat.calls import REMEMBERED_SIGNATURES
from xcompat.ops import private

if TYPE_CHECKING:
    from xcompat.ops.gate import GateLike
    from xcompat.ops.operation import Shortcut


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


class FastPath(ABC):
    names: ClassVar[tuple[str, ...]]

    def __init__(self, gate: GateLike) -> None:
        self._gate, self._is_open = gate, True
        self._lanes: dict[Hashable, Any] = {}
        self._aliases: dict[str, _Alias] = {}
        self._away: dict[str, int] = {}
        """For each name that is torch's for now, the calls under way that need it so."""
        self._lock = threading.Lock()
        self._unregister: list[Callable[[], object]] = []
        for name in self.names:
            original = getattr(F, name)
            if inspect.isbuiltin(original):  # A fast path would skip the app's own replacement.
                stand_in = functools.update_wrapper(self._stand_in(original), original)
                alias = self._aliases[name] = _Alias(stand_in)
                functools.update_wrapper(alias, original)
                self._unregister.append(private.alias_in_torchscript(alias, name))
                setattr(F, name, alias)

    @abstractmethod
    def _stand_in(self, original: private.Kernel) -> private.Kernel:
        """It runs for every call with cold caches, where each fact that it reads costs half a microsecond."""

    @abstractmethod
    def _lane(self, operation: Any, like: Any, shortcut: Shortcut) -> Any:
        """What the stand-in needs to repeat such a call. Nothing if it cannot."""

    def remove(self) -> None:
        """Someone who has wrapped a stand-in keeps it, but from now on it only passes calls through."""
        self._is_open = False
        self._lanes.clear()
        for name, alias in self._aliases.items():
            if getattr(F, name) is alias:
                setattr(F, name, alias.__wrapped__)
        while self._unregister:
            self._unregister.pop()()

    def _remember(self, brief: Hashable, operation: Any, args: Sequence[Any], shortcut: Shortcut) -> None:
        if len(self._lanes) > REMEMBERED_SIGNATURES:
            self._lanes.clear()
        if self._is_open:
            self._lanes[brief] = ()
            with contextlib.suppress(Exception):  # A newer torch may lack what a lane leans on.
                self._lanes[brief] = self._lane(operation, operation.make(args), shortcut)

    def _by_its_own_name(self, original: private.Kernel, *args: Any, **kwargs: Any) -> Any:
        """A tensor subclass or a function mode may compare functions by identity, so the name is torch's meanwhile."""
        name = original.__name__
        with self._lock:
            if getattr(F, name) is self._aliases[name]:
                setattr(F, name, original)
                self._away[name] = 0
            if is_counted := name in self._away:
                self._away[name] += 1
        try:
            return original(*args, **kwargs)
        finally:
            if is_counted:
                self._come_back(name, original)

    def _come_back(self, name: str, original: private.Kernel) -> None:
        with self._lock:
            self._away[name] -= 1
            if not self._away[name]:
                del self._away[name]
                if self._is_open and getattr(F, name) is original:
                    setattr(F, name, self._aliases[name])
