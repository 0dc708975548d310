"""Decide what each of the app's calls is worth: a scan, a comparison, a finding or a remedy."""

import collections
import math
import random
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from xcompat import failures
from xcompat.calls import Call
from xcompat.checking import sentences
from xcompat.checking.attempt import Attempt
from xcompat.checking.mending import Mender
from xcompat.checking.outcome import CheckResult
from xcompat.checking.places import Places
from xcompat.checking.scanning import Taint, first_spot, taint
from xcompat.ops import OPS, private
from xcompat.ops.comparison import Comparison
from xcompat.ops.operation import Operation, dtype_name, fingerprint
from xcompat.ops.route import tensors_in
from xcompat.probing.results import CheckFinding

_MOST_SIGNATURES = 50_000
_EARLY_CALLS = 16
"""The nth call of a signature is compared with a chance of this many in n, while there is time."""
_SPARE_SECONDS, _SPARE_SHARE = 1.0, 0.05
_LOOKS_AT_A_TAINT = 3
_MOST_SHAPES = 16


@dataclass
class Signature:
    call: Call
    count: int = 0
    is_due: bool = True
    is_drawn: bool = False
    is_comparable: bool = True
    shapes: set[torch.Size] = field(default_factory=set)
    """Of its results, which a float such as a scale factor may change."""
    harmless: collections.Counter[Taint] = field(default_factory=collections.Counter)
    """How often a result with that taint was right, as a mask's is."""


class _Thread(threading.local):
    is_busy = False
    """Inside a call that is being checked. Its parts, and the check's own calls, pass unseen."""
    is_repeating = False
    inspections = 0
    clean: Signature | None = None
    """That of the latest inspection, if its call can be made twice and its result gave no cause for doubt."""
    first_try: RuntimeError | Literal["tainted"] | None = None
    """What became of this call on the short way."""
    met_fault = False
    """A kernel failed during that call, though a router may have got past it."""


class Checker:
    def __init__(self, result: CheckResult, mender: Mender, on_progress: Callable[[], None]) -> None:
        self.result, self.places, self.thread = result, Places(), _Thread()
        self._mender, self._on_progress = mender, on_progress
        self._signatures: dict[Hashable, Signature] = {}
        self._chance, self._started, self._spent = random.Random(0), time.monotonic(), 0.0
        self._overflow: CheckFinding | None = None
        """One that may be meant, as when a mask is cast. It counts once NaN comes of infinities."""
        self._source_of_nan: CheckFinding | None = None

    def inspect(self, operation: Operation[Any], args: Any, run: Callable[[Call | None], Any]) -> Any:
        """The result of `run`, or a right one in its place. `run` takes the call's description."""
        if self.thread.is_busy:
            return run(None)
        self.thread.is_busy, self.thread.clean = True, None
        self.thread.inspections += 1
        try:
            return self._inspect(operation, args, run)
        finally:
            self.thread.is_busy = self.thread.met_fault = False

    def count(self, signature: Signature) -> None:
        """One more call has been made. Draw whether the next is compared."""
        self.result.calls += 1
        signature.count += 1
        signature.is_drawn = (
            signature.is_comparable
            and self._chance.random() * signature.count < _EARLY_CALLS
            and self._spent < _SPARE_SECONDS + _SPARE_SHARE * (time.monotonic() - self._started)
        )

    def note_fault(self, _: Call) -> None:
        self.thread.met_fault = True

    def _inspect(self, operation: Operation[Any], args: Any, run: Callable[[Call | None], Any]) -> Any:
        try:
            signature = self._signature(operation, args)
            is_due = signature.is_comparable and (signature.is_due or signature.is_drawn)
            attempt = Attempt(operation, args, is_due)
        except Exception as error:
            self.give_up(OPS[operation.ops[0]].words, error)
            return run(None)
        try:
            output = run(signature.call)
        except RuntimeError as error:
            return self._mender.after_error(attempt, self._located(signature), error)
        self.count(signature)
        try:
            if self.thread.met_fault:
                return self._mender.after_detour(attempt, self._located(signature), output)
            if self.thread.first_try and (finding := self._passing_fault(attempt, signature, output)):
                return self._mender.after_wrong_result(attempt, finding, output, None)
            return self._examine(attempt, signature, output, is_due)
        except Exception as error:
            self.give_up(OPS[operation.ops[0]].words, error)
            return output

    def _passing_fault(self, attempt: Attempt, signature: Signature, output: Any) -> CheckFinding | None:
        """The call has gone well at its second try, so the first was the kernel's fault."""
        first, call = self.thread.first_try, self._located(signature)
        if isinstance(first, RuntimeError):
            return (
                sentences.failure(call, failures.first_line(first)) if attempt.blames_kernel(first) else None
            )
        with torch.no_grad(), private.without_dispatch_modes():
            return None if taint(output) else sentences.wrong_result(call, math.inf)

    def give_up(self, op: str, error: Exception) -> None:
        """No trouble of the check's own may stop the app."""
        is_full = failures.classify(str(error)) == "memory"
        reason = "memory was short" if is_full else f"the check failed ({failures.first_line(error)[:80]})"
        self.result.skip(op, reason)

    def _signature(self, operation: Operation[Any], args: Any) -> Signature:
        # Floats, such as a step's noise level, do not choose a kernel.
        key = operation.function, fingerprint(args, with_floats=False)
        if (signature := self._signatures.get(key)) is None:
            if len(self._signatures) > _MOST_SIGNATURES:
                self._signatures.clear()
            call = replace(operation.describe(args), module=self.places.here())
            signature = self._signatures[key] = Signature(call)
        return signature

    def _located(self, signature: Signature) -> Call:
        """A forward pass goes by its own name, also where it prepares a backward one."""
        call = signature.call
        plain = {name: replace(spec, needs_grad=False) for name, spec in call.tensors.items()}
        op = call.op if plain == call.tensors else OPS[call.op].follows or call.op
        return replace(call, op=op, tensors=plain, module=self.places.here())

    def _examine(self, attempt: Attempt, signature: Signature, output: Any, is_due: bool) -> Any:
        operation, spot = attempt.operation, None
        outputs = operation.meaningful(attempt.args, operation.results(attempt.args, output))
        if not all(map(private.is_plain, tensors_in(outputs))):
            self.result.skip(OPS[signature.call.op].words, "its tensors are of a special kind")
            return output
        with torch.no_grad(), private.without_dispatch_modes():
            found = taint(outputs)
            if found == "nan" and attempt.before is not None and taint(attempt.before) == "nan":
                self._spread(attempt, signature)
                return output
            shape = getattr(outputs[0], "shape", None) if outputs else None
            if shape is not None and shape not in signature.shapes and len(signature.shapes) < _MOST_SHAPES:
                signature.shapes.add(shape)
                is_due = signature.is_comparable
            is_repeatable = signature.is_comparable and not attempt.writes
            if is_repeatable and not (found or is_due or operation.why_incomparable(attempt.args)):
                self.thread.clean = signature
            is_suspect = bool(found) and signature.harmless[found] < _LOOKS_AT_A_TAINT
            if not (is_due or is_suspect):
                return output
            if attempt.before is None:  # Its operand is gone, so the next such call is the one to judge.
                signature.is_due = True
                return output
            if found and isinstance(outputs[0], Tensor):
                spot = first_spot(outputs[0].detach())
        comparison = self._compare(attempt, signature, output, spot)
        if comparison.verdict == "wrong":
            signature.is_due = True
            finding = sentences.wrong_result(self._located(signature), comparison.error)
            return self._mender.after_wrong_result(attempt, finding, output, spot)
        if found:
            signature.harmless[found] += 1
            self._trace(attempt, self._located(signature), outputs, found, comparison)
        return output

    def _compare(
        self, attempt: Attempt, signature: Signature, output: Any, spot: tuple[int, ...] | None
    ) -> Comparison:
        started, is_repeat = time.monotonic(), not signature.is_due
        signature.is_due = False
        comparison = attempt.judge(output, spot)
        if spot is not None and comparison.verdict == "right" and not is_repeat:
            comparison = attempt.judge(output)
        self._spent += (time.monotonic() - started) * is_repeat
        if comparison.verdict == "unchecked":
            signature.is_comparable = False
            self.result.skip(OPS[signature.call.op].words, comparison.reason)
        else:
            self.result.compared += 1
        self._on_progress()
        return comparison

    def _trace(
        self, attempt: Attempt, call: Call, outputs: list[Any], found: Taint, comparison: Comparison
    ) -> None:
        """A right kernel has made NaN or infinity. Scaled gradients overflow by design, and so do masks."""
        if private.running_node() >= 0:
            return
        if comparison.verdict == "overflow":
            dtype = next(each.dtype for each in tensors_in(outputs) if taint(each))
            finding = sentences.overflow(call, dtype_name(dtype))
            if found != "-inf" and call.module and "copy" not in call.function:
                self._mender.tell(finding)
            self._overflow = finding
        if found == "nan":
            own = sentences.undefined(call, comparison.verdict == "right")
            is_from_overflow = comparison.verdict == "overflow" or taint(attempt.before)
            self._source_of_nan = self._overflow if self._overflow and is_from_overflow else own
            self.result.stray_nan = self._source_of_nan.message

    def _spread(self, attempt: Attempt, signature: Signature) -> None:
        """NaN is a module's own affair until it reaches another."""
        if not all(each.mended for each in self.result.findings) or private.running_node() >= 0:
            return
        call, source = self._located(signature), self._source_of_nan
        if call.module and not (source and source.kind == "bad input" and source.module == call.module):
            weights = [each for each in tensors_in(attempt.before) if private.is_weight(each)]
            in_weights = taint(weights) == "nan"
            self._mender.tell((not in_weights and source) or sentences.bad_input(call, in_weights))
