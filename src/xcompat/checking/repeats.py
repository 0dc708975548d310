"""The short way for a call like one that was right. Nearly all of an app's calls take it."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from xcompat.calls import REMEMBERED_SIGNATURES, Observer
from xcompat.checking.checker import Checker, Signature
from xcompat.checking.scanning import taint
from xcompat.ops import private
from xcompat.ops.operation import fingerprint


class Repeats:
    """Such a call is noted, made whole and scanned. At any doubt it is made again, the long way."""

    def __init__(self, checker: Checker, observer: Observer, device_type: str) -> None:
        self._checker, self._observer = checker, observer
        self._is_capturing = torch.cuda.is_current_stream_capturing if device_type == "cuda" else bool
        self._known: dict[Hashable, Signature] = {}

    def call(self, op: Any, args: Any, kwargs: dict[str, Any], long_way: Callable[[], Any]) -> Any:
        checker, thread = self._checker, self._checker.thread
        try:
            key = op, fingerprint((*args, *kwargs.items()))
            signature = self._known.get(key)
        except private.FAILURES:  # Some kinds of tensor have no strides.
            return long_way()
        outer_try = thread.first_try  # This may be a part of a call that is being made again.
        is_settled = signature and not (
            signature.is_due or signature.is_drawn or outer_try or thread.met_fault
        )
        if signature and is_settled and not (private.dispatch_modes() or self._is_capturing()):
            if (output := self._repeated(signature, op, args, kwargs)) is not None:
                checker.count(signature)
                thread.inspections, thread.clean = thread.inspections + 1, signature
                return output
            self._known.pop(key, None)
        before = thread.inspections
        try:
            output = long_way()
        finally:
            thread.first_try = outer_try
        is_scanned = type(output) is Tensor and output.is_floating_point() and output.element_size() > 1
        if thread.inspections == before + 1 and thread.clean and is_scanned and not private.writes(op):
            if len(self._known) > REMEMBERED_SIGNATURES:
                self._known.clear()
            self._known[key] = thread.clean
        return output

    def _repeated(self, signature: Signature, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        thread = self._checker.thread
        thread.is_busy = thread.is_repeating = True
        self._observer.begin(signature.call, "native")
        try:
            output: Tensor = op(*args, **kwargs)
            if taint(output):  # This waits for the card.
                thread.first_try = "tainted"
            return None if thread.first_try or thread.met_fault else output
        except private.FAILURES as error:
            thread.first_try = error.with_traceback(None) if isinstance(error, RuntimeError) else None
            return None
        finally:
            self._observer.end(signature.call)
            thread.is_busy = thread.is_repeating = False
