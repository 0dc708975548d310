"""Put a policy into torch, and take it out again."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

from xcompat.calls import Watch
from xcompat.importing import when_imported
from xcompat.ops import private
from xcompat.ops.attention.fast_path import AttentionLanes
from xcompat.ops.convolution import direct
from xcompat.ops.convolution.fast_path import ConvolutionLanes
from xcompat.ops.matmul.operation import Suppression
from xcompat.ops.operation import Operation
from xcompat.policy.model import Policy
from xcompat.routing.flags import Flags
from xcompat.routing.ops import FAMILIES, operations_of
from xcompat.routing.router import Router
from xcompat.routing.rules import Rules


class Installation:
    def __init__(self, policy: Policy, watch: Watch | None = None, light: bool | None = None) -> None:
        """`light` allows lanes. By default a GPU has them; on a CPU no kernel is short enough to gain."""
        self._light = (policy.runtime != "cpu" if light is None else light) and private.suits_lanes()
        self._rules, self._flags, self._watch = Rules(policy), Flags(policy), watch
        self._thorough = watch is not None and watch.thorough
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
        return self._is_needed(family) or self._thorough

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
            self._attach(router)
            if operation.function == "aten::_convolution" and self._device_type == "cuda":
                self._undo_steps.extend(direct.intercept_direct_calls(router, self._rules))

    def _attach(self, router: Router) -> None:
        operation = router.operation
        light = self._light and not self._thorough
        if light and operation.function == "aten::_convolution" and not self._flags.are_held:
            binding = self._rules.binding(operation.ops)
            # Traced TorchScript enters where the lanes do, so it must not be able to reach a faulty kernel.
            if not binding or direct.upholds(binding):
                self._undo_steps.append(ConvolutionLanes(router).remove)
                return
        self._undo_steps.append(private.override(operation.function, self._device_type, router.kernel()))
        if light and operation.function == "aten::scaled_dot_product_attention":
            self._undo_steps.append(AttentionLanes(router).remove)

    def undo(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()
