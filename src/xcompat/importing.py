"""Run code just before or after a module is really imported. Looking for the module does not count."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Every process under `xcompat run` loads this module, and typing is slow to import.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _Watcher:
    """The finder for one module. It hands the real work to the other finders."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.before: list[Callable[[], object]] = []
        self.after: list[Callable[[], object]] = []
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name or self._searching:
            return None
        self._searching = True  # Another import hook may ask all finders in turn, as this one does.
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if spec.loader is not None:
                        spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching = False

    def retire_if_idle(self) -> None:
        if not self.before and not self.after:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]


class _Loader:
    def __init__(self, real: Any, watcher: _Watcher) -> None:
        self._real, self._watcher = real, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        # The module is not in sys.modules yet, so these callbacks see it as not imported.
        while self._watcher.before:
            self._watcher.before.pop(0)()
        return self._real.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._real
        if module.__spec__ is not None:
            module.__spec__.loader = self._real
        self._real.exec_module(module)
        while self._watcher.after:
            self._watcher.after.pop(0)()
        self._watcher.retire_if_idle()


def when_imported(
    name: str, before: Callable[[], object] | None = None, after: Callable[[], object] | None = None
) -> Callable[[], None]:
    """Call `before` and `after` around the import of `name`, or now if it is imported.

    Returns a function that cancels whichever has not run.
    """
    if sys.modules.get(name) is not None:
        for callback in filter(None, (before, after)):
            callback()
        return lambda: None
    finders: list[Any] = sys.meta_path
    watcher = next((each for each in finders if isinstance(each, _Watcher) and each.name == name), None)
    if watcher is None:
        watcher = _Watcher(name)
        finders.insert(0, watcher)
    waiting = [(watcher.before, before), (watcher.after, after)]
    for callbacks, wanted in waiting:
        if wanted is not None:
            callbacks.append(wanted)

    def cancel() -> None:
        for callbacks, wanted in waiting:
            if wanted is not None and wanted in callbacks:
                callbacks.remove(wanted)
        watcher.retire_if_idle()

    return cancel
