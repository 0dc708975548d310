"""Put a policy into torch, keep it up to date as verdicts arrive, and take it out again."""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xcompat.calls import Watch
from xcompat.importing import when_imported
from xcompat.ops import OPS, OVERLOADS, is_dispatcher_name, overloads_of, private
from xcompat.ops.family import Overloads
from xcompat.policy.model import Decision, Policy
from xcompat.routing.flags import Flags
from xcompat.routing.gate import Gate
from xcompat.routing.on_demand import Examine, GrowingRules, watch_gradient


class _Interception(NamedTuple):
    decisions: list[Decision]
    """Those that it was laid out for."""
    steps: contextlib.ExitStack


@contextlib.contextmanager
def _without_switching_threads() -> Iterator[None]:
    """No other thread may make a call between one interception and the next."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(10)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


class Installation:
    def __init__(
        self,
        policy: Policy,
        watch: Watch | None = None,
        fast: bool | None = None,
        examine: Examine | None = None,
    ) -> None:
        """`fast` allows fast paths. By default a GPU has them; on a CPU no kernel is short enough to gain.

        `examine` is asked for the verdict on each subject that `policy` leaves open, before its first call.
        """
        self._rules, self._flags, self._watch = (
            GrowingRules(policy, examine, self._follow),
            Flags(policy),
            watch,
        )
        self._thorough = watch is not None and watch.thorough
        self._fast = (policy.runtime != "cpu" if fast is None else fast) and not self._thorough
        self._device_type = "cpu" if policy.runtime == "cpu" else "cuda"
        self._policy = policy
        self._available: list[Overloads] = []
        """The groups of overloads whose package is imported."""
        self._kernel_of = functools.cache(private.current_kernel)
        self._intercepted: dict[Overloads, _Interception] = {}
        self._untag: Callable[[], None] = lambda: None
        self._steps = contextlib.ExitStack()
        self.undo = self._steps.close
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.undo)
            self._steps.callback(self._flags.restore)
            self._flags.apply()
            self._steps.callback(self._withdraw)
            by_package: dict[str, list[Overloads]] = {}
            for group in OVERLOADS:
                by_package.setdefault(OPS[group.ops[0]].package or "torch", []).append(group)
            for package, groups in by_package.items():
                self._steps.callback(when_imported(package, after=functools.partial(self._take_on, groups)))
            self._take_on(self._newly_faulty())
            self._tag()
            on_failure.pop_all()

    def _tag(self) -> None:
        self._untag()
        digest = zlib.crc32(repr((self._policy.decisions, self._policy.guards)).encode())
        self._untag = private.tag_compiled_code(f"xcompat-{digest:08x}")

    def _withdraw(self) -> None:
        self._available.clear()
        self._untag()
        while self._intercepted:
            self._intercepted.popitem()[1].steps.close()

    def _is_needed(self, group: Overloads) -> bool:
        # A model that only infers must not pay at every call for a gradient that it leaves untested.
        awaited = group.ops[:1] if group.gradient_kernels else group.ops
        return (
            group.may_refuse
            or not self._rules.decided_ops.isdisjoint(group.ops)
            or not self._rules.open_ops.isdisjoint(awaited)
            or not self._rules.guard_ids.isdisjoint(group.guards)
        )

    def _newly_faulty(self) -> list[Overloads]:
        """Ops outside the families, against which something was learned."""
        groups = map(overloads_of, sorted(filter(is_dispatcher_name, self._rules.decided_ops)))
        return [group for group in dict.fromkeys(groups) if group not in self._available]

    def adopt(self, policy: Policy) -> None:
        self._rules.adopt(policy)
        self._follow(policy)

    def _take_on(self, groups: list[Overloads]) -> None:
        self._available += groups
        for gate in self._arrange(groups):
            gate.load_if_vital()
        for group in (each for each in groups if each.ops[-1] in self._rules.open_ops):
            for function in group.gradient_kernels:
                self._steps.callback(watch_gradient(function, group.ops[-1], self._device_type, self._rules))

    def _follow(self, policy: Policy) -> None:
        """New verdicts have come, perhaps in the middle of a call or after `undo`."""
        before, self._policy = self._policy, policy
        if not self._available:
            return
        with _without_switching_threads():
            if policy.flags != before.flags:
                self._flags.restore()
                self._flags = Flags(policy)
                self._steps.callback(self._flags.restore)
                self._flags.apply()
            self._available += self._newly_faulty()
            gates = self._arrange(self._available)
        for gate in gates:  # Only now, since an import lets other threads run.
            gate.load_if_vital()
        if policy.decisions != before.decisions:
            self._tag()

    def _arrange(self, groups: list[Overloads]) -> list[Gate]:
        """Intercept those that need it. A new ban also voids the shortcuts and lanes that were made without it."""
        wanted = [group for group in groups if self._thorough or self._is_needed(group)]
        for group in groups:
            old = self._intercepted.get(group)
            if old and (group not in wanted or old.decisions != self._rules.binding(group.ops)):
                self._intercepted.pop(group).steps.close()
        new, gates = [group for group in wanted if group not in self._intercepted], []
        # All of them take hold of torch's kernels before any is overridden.
        for group, functions in [(group, self._within_reach(group)) for group in new]:
            steps = contextlib.ExitStack()
            self._intercepted[group] = _Interception(self._rules.binding(group.ops), steps)
            for function in functions:
                gates.append(self._gate_at(function))
                steps.callback(gates[-1].take_out)
        return gates

    def _within_reach(self, group: Overloads) -> list[str]:
        """Where torch's own kernel would be lost, an override has to be worth that."""
        does_without = not (private.CAN_WRAP_KERNELS or group.needs_original) and self._is_needed(group)
        functions = filter(private.exists, group.functions)
        return [each for each in functions if self._kernel_of(each, self._device_type) or does_without]

    def _gate_at(self, function: str) -> Gate:
        gate = Gate(function, self._device_type, self._kernel_of, self._rules, self._flags, self._watch)
        try:
            gate.put_in(self._fast and private.suits_fast_paths())
        except (AttributeError, TypeError):  # A newer torch lacks what a fast path leans on.
            gate.put_in(fast=False)
        return gate
