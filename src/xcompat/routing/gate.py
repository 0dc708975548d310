"""What stands in the way of one function's calls from the start. Unless it has a ban, its router loads at the first."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
import time
from typing import TYPE_CHECKING, Any

from xcompat.errors import warn
from xcompat.ops import LIBRARY, LIBRARY_ROUTES, family_name, overloads_of, private

if TYPE_CHECKING:
    from torch import Tensor

    from xcompat.calls import Watch
    from xcompat.ops.gate import Steps
    from xcompat.ops.operation import KernelOf
    from xcompat.routing.flags import Flags
    from xcompat.routing.on_demand import GrowingRules
    from xcompat.routing.router import Router

_SECONDS_BEFORE_LOADING_AGAIN = 5.0
_loading = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child would wait for ever for a module that a thread had half loaded.
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )


class Gate:
    def __init__(
        self,
        function: str,
        device_type: str,
        kernel_of: KernelOf,
        rules: GrowingRules,
        flags: Flags,
        watch: Watch | None,
    ) -> None:
        self.function, self.device_type, self._overloads = function, device_type, overloads_of(function)
        self._kernel_of, self._rules, self._flags, self._watch = kernel_of, rules, flags, watch
        self.bans = rules.binding(self._overloads.ops)
        self.holds_flags = flags.are_held
        self.has_open_subjects = not rules.open_ops.isdisjoint(self._overloads.ops)
        self._steps = contextlib.ExitStack()
        self._router: Router | None = None
        self._failed_at: float | None = None
        self._stock: Any = kernel_of(function, device_type)

    def put_in(self, fast: bool) -> None:
        """With a fast path, if `fast` and its family has one."""
        with contextlib.ExitStack() as steps:
            for undo in self._interception(fast):
                steps.callback(undo)
            self._steps = steps.pop_all()

    def take_out(self) -> None:
        self._steps.close()

    def _interception(self, fast: bool) -> Steps:
        if not (module := self._overloads.interception):
            return self.override()
        own = importlib.import_module(f"xcompat.ops.{family_name(self._overloads.ops[0])}.{module}")
        steps: Steps = own.intercept(self, fast)
        return steps

    def override(self) -> Steps:
        yield private.override(self.function, self.device_type, self.kernel())
        yield private.decomposing_in_export(self.function)

    def _load(self) -> None:
        with _loading:
            from xcompat.ops.operation import operation_for
            from xcompat.routing.router import Router

            if self._router is None:
                operation = operation_for(self.function, self.device_type, self._kernel_of)
                for route in {route for ban in self.bans for route in ban.routes}:
                    operation.route(route)  # The generic ones are in a module of their own.
                self._router = Router(operation, self._rules, self._flags, self._watch)

    def router(self) -> Router | None:
        """None while it cannot be loaded."""
        failed_at = self._failed_at
        if self._router is None and (
            failed_at is None or time.monotonic() >= failed_at + _SECONDS_BEFORE_LOADING_AGAIN
        ):
            try:
                self._load()
            except Exception as error:  # The app's call must go on.
                self._failed_at = time.monotonic()
                if failed_at is None:
                    warn(
                        f"xcompat could not load its routes, so some steps run unprotected ({error!r}). "
                        "If xcompat was just updated or moved, restart the app. Otherwise please report this."
                    )
        return self._router

    def load_if_vital(self) -> None:
        """xcompat's files may be gone by the first call, which a ban or a lost kernel cannot leave to torch."""
        if self._stock is None:
            if self.router() is None:
                self.take_out()
        elif self.bans:
            self.router()

    def kernel(self) -> private.Kernel:
        routed = None

        def kernel(*args: Any, **kwargs: Any) -> Any:
            nonlocal routed
            if routed is None:
                if (router := self.router()) is None:
                    return self._stock(*args, **kwargs)
                routed = router.kernel()
            return routed(*args, **kwargs)

        return private.hidden_from_compiler(kernel)

    def test_open_subjects(self) -> None:
        self._rules.settle_all(self._overloads.ops)

    def avoids(self, route: str, op: str, like: Tensor) -> bool:
        name = LIBRARY_ROUTES[self._rules.runtime] if route == LIBRARY else route
        return name in self._rules.avoided(op, like)
