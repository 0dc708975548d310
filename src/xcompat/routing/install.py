"""Put a policy into torch, and take it out again."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from typing import Any

from xcompat.calls import Watch
from xcompat.importing import when_imported
from xcompat.policy.model import Policy
from xcompat.routing import direct, private, tripwires
from xcompat.routing.flags import Flags
from xcompat.routing.operation import Operation
from xcompat.routing.ops import FAMILIES, operations_of
from xcompat.routing.ops.plain import Suppression
from xcompat.routing.router import Router
from xcompat.routing.rules import Rules


class Installation:
    def __init__(self, policy: Policy, watch: Watch | None = None, light: bool | None = None) -> None:
        """`light` allows tripwires. By default a GPU has them; on a CPU no kernel is short enough to gain."""
        self._light = policy.runtime != "cpu" if light is None else light
        self._rules, self._flags, self._watch = Rules(policy), Flags(policy), watch
        self._device_type = "cpu" if policy.runtime == "cpu" else "cuda"
        self._undo_steps: list[Callable[[], None]] = [self._flags.restore]
        try:
            self._flags.apply()
            self._intercept([family for family in FAMILIES if family is not Suppression])
            if self._is_wanted(Suppression):
                self._undo_steps.append(
                    when_imported("torchvision", after=lambda: self._intercept([Suppression]))
                )
            digest = zlib.crc32(repr((policy.decisions, policy.guards)).encode())
            self._undo_steps.append(private.tag_compiled_code(f"xcompat-{digest:08x}"))
        except BaseException:
            self.undo()
            raise

    def _is_needed(self, family: type[Operation[Any]]) -> bool:
        return (
            family.may_refuse
            or not self._rules.decided_ops.isdisjoint(family.ops)
            or any(guard.id in self._rules.guard_ids for guard in family.guards)
        )

    def _is_wanted(self, family: type[Operation[Any]]) -> bool:
        return self._is_needed(family) or (self._watch is not None and self._watch.thorough)

    def _intercept(self, families: list[type[Operation[Any]]]) -> None:
        # All of them take hold of torch's kernels before any is overridden.
        operations = [
            operation
            for family in filter(self._is_wanted, families)
            for operation in operations_of(family, self._device_type)
            if operation.keeps_original or (self._is_needed(family) and not private.CAN_WRAP_KERNELS)
        ]
        for operation in operations:
            router = Router(operation, self._rules, self._flags, self._watch)
            if not self._lay_tripwires(router):
                self._register(router)
            if operation.function == "aten::_convolution" and self._device_type == "cuda":
                self._undo_steps.extend(direct.intercept_direct_calls(router, self._rules))

    def _lay_tripwires(self, router: Router) -> bool:
        """They suffice where a call that slips past them still cannot reach a faulty kernel."""
        thorough = self._watch is not None and self._watch.thorough
        kind = tripwires.kind_for(router.operation.function)
        if not self._light or thorough or kind is None:
            return False
        if self._flags.are_held and router.operation.function == "aten::_convolution":
            return False
        binding = self._rules.binding(router.operation.ops)
        switched_off = self._flags.upholding(binding)
        if switched_off is None and not direct.upholds(binding):
            return False
        wires = kind(router, functools.partial(self._register, router))
        self._undo_steps.append(wires.remove)
        self._undo_steps.extend(private.before_switching_on(name, wires.trip) for name in switched_off or ())
        return True

    def _register(self, router: Router) -> None:
        self._undo_steps.append(
            private.override(router.operation.function, self._device_type, router.kernel())
        )

    def undo(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()
