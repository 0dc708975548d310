"""What stands in the way of one function's calls from the start. Its router loads at the first of them."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from xcompat.errors import warn
from xcompat.ops import LIBRARY, LIBRARY_ROUTES, family_name, overloads_of, private

if TYPE_CHECKING:
    from torch import Tensor

    from xcompat.calls import Watch
    from xcompat.ops.gate import Ban, Steps
    from xcompat.ops.operation import KernelOf
    from xcompat.routing.flags import Flags
    from xcompat.routing.on_demand import GrowingRules
    from xcompat.routing.router import Router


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
        self.bans: Sequence[Ban] = rules.binding(self._overloads.ops)
        self.holds_flags = flags.are_held
        self.has_open_subjects = not rules.open_ops.isdisjoint(self._overloads.ops)
        self._steps = contextlib.ExitStack()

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

    @functools.cached_property
    def router(self) -> Router:
        from xcompat.ops.operation import operation_for
        from xcompat.routing.router import Router

        operation = operation_for(self.function, self.device_type, self._kernel_of)
        # Two threads may make the first call, and a fast path must ask the router that the kernel uses.
        first: Router = vars(self).setdefault(
            "router", Router(operation, self._rules, self._flags, self._watch)
        )
        return first

    def kernel(self) -> private.Kernel:
        run = None

        def kernel(*args: Any, **kwargs: Any) -> Any:
            nonlocal run
            if run is None:
                run = self._routed_or_stock()
            return run(*args, **kwargs)

        return private.hidden_from_compiler(kernel)

    def _routed_or_stock(self) -> private.Kernel:
        try:
            return self.router.kernel()
        except Exception as error:  # The app's call must go on.
            self.take_out()
            warn(
                f"xcompat could not load its routes for {self.function}, and leaves it to torch ({error!r}). "
                "If xcompat was just updated or moved, restart the app. Otherwise please report this."
            )
            stock: private.Kernel = private.overload(self.function)
            return stock

    def test_open_subjects(self) -> None:
        self._rules.settle_all(self._overloads.ops)

    def avoids(self, route: str, op: str, like: Tensor) -> bool:
        name = LIBRARY_ROUTES[self._rules.runtime] if route == LIBRARY else route
        return name in self._rules.avoided(op, like)
