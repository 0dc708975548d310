"""Put a policy into torch, and take it out again."""

import contextlib
import functools
import zlib
from typing import Any

from xcompat.calls import Watch
from xcompat.importing import when_imported
from xcompat.ops import FAMILIES, OPS, private
from xcompat.ops.operation import Operation, operation_types
from xcompat.policy.model import Policy
from xcompat.routing.flags import Flags
from xcompat.routing.router import Router
from xcompat.routing.rules import Rules


class Installation:
    def __init__(self, policy: Policy, watch: Watch | None = None, fast: bool | None = None) -> None:
        """`fast` allows fast paths. By default a GPU has them; on a CPU no kernel is short enough to gain."""
        self._rules, self._flags, self._watch = Rules(policy), Flags(policy), watch
        self._thorough = watch is not None and watch.thorough
        self._fast = (policy.runtime != "cpu" if fast is None else fast) and not self._thorough
        self._device_type = "cpu" if policy.runtime == "cpu" else "cuda"
        self._steps = contextlib.ExitStack()
        self.undo = self._steps.close
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.undo)
            self._steps.callback(self._flags.restore)
            self._flags.apply()
            by_package: dict[str, list[type[Operation[Any]]]] = {}
            for kind in (each for family in FAMILIES for each in operation_types(family)):
                if self._thorough or self._is_needed(kind):
                    by_package.setdefault(OPS[kind.ops[0]].package or "torch", []).append(kind)
            for package, kinds in by_package.items():
                self._steps.callback(when_imported(package, after=functools.partial(self._intercept, kinds)))
            digest = zlib.crc32(repr((policy.decisions, policy.guards)).encode())
            self._steps.callback(private.tag_compiled_code(f"xcompat-{digest:08x}"))
            on_failure.pop_all()

    def _is_needed(self, kind: type[Operation[Any]]) -> bool:
        return (
            kind.may_refuse
            or not self._rules.decided_ops.isdisjoint(kind.ops)
            or any(guard.id in self._rules.guard_ids for guard in kind.guards)
        )

    def _intercept(self, kinds: list[type[Operation[Any]]]) -> None:
        # All of them take hold of torch's kernels before any is overridden.
        operations = [
            kind(function, self._device_type)
            for kind in kinds
            for function in filter(private.exists, kind.functions)
        ]
        for operation in operations:
            if operation.keeps_original or (
                self._is_needed(type(operation)) and not private.CAN_WRAP_KERNELS
            ):
                router = Router(operation, self._rules, self._flags, self._watch)
                try:
                    self._attach(router, self._fast and private.suits_fast_paths())
                except (AttributeError, TypeError):  # A newer torch lacks what a fast path leans on.
                    self._attach(router, False)

    def _attach(self, router: Router, fast: bool) -> None:
        with contextlib.ExitStack() as steps:
            for undo in router.operation.intercept(router, fast):
                steps.callback(undo)
            self._steps.push(steps.pop_all())
