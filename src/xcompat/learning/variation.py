"""Vary a failing call in the worker, to find which calls the fault reaches and which routes avoid it."""

import bisect
import math
import re
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from xcompat.calls import Call, Exempt
from xcompat.ops import DTYPES
from xcompat.probing.results import BROKEN
from xcompat.probing.tasks import Case, CaseReply, TorchWorker, Variants


def _manner(reply: CaseReply) -> tuple[str, str]:
    """A variant that is simply invalid raises an error too, but another one."""
    return reply.status, re.sub(r"\d+", "", reply.detail)[:60] if reply.status == "error" else ""


def _in_dtype(call: Call, dtype: str) -> Call:
    tensors = {
        name: replace(spec, dtype=dtype) if spec.dtype == call.dtype else spec
        for name, spec in call.tensors.items()
    }
    options = {
        name: {"torch": dtype} if value == {"torch": call.dtype} else value
        for name, value in call.options.items()
    }
    return replace(call, dtype=dtype, tensors=tensors, options=options)


class Variation:
    """Whatever there is no time or no verdict for counts as faulty, so a rule errs on the wide side."""

    def __init__(self, worker: TorchWorker, failing: Mapping[str, CaseReply], seconds: float) -> None:
        self._worker, self._failing = worker, failing
        self._deadline = time.monotonic() + seconds

    def _replies(self, call: Call) -> Iterator[tuple[CaseReply, CaseReply]]:
        for route, original in self._failing.items():
            is_late = time.monotonic() > self._deadline
            yield (
                CaseReply("inconclusive") if is_late else self._worker.run(Case(call, route, from_app=True)),
                original,
            )

    def passes(self, call: Call) -> bool:
        return all(reply.status == "ok" for reply, _ in self._replies(call))

    def _clears_a_side(self, narrow: Call) -> bool:
        """Its other sides are so short that the result may be trivial, as the norm of one value is."""
        return all(reply.status == "ok" and not reply.is_blank for reply, _ in self._replies(narrow))

    def fails_alike(self, call: Call) -> bool:
        return any(_manner(reply) == _manner(original) for reply, original in self._replies(call))

    def exempt(self, call: Call, variants: Variants) -> Exempt | None:
        """The calls that the faulty routes get right. A fault that comes and goes leaves none."""
        if not all(
            self.fails_alike(call)
            for _ in range(2 * any(each.status == "wrong" for each in self._failing.values()))
        ):
            return None
        packed = {name: replace(spec, strides=None) for name, spec in call.tensors.items()}
        unbiased = {name: spec for name, spec in call.tensors.items() if name != "bias"}
        found = replace(
            self._small_calls(call, variants),
            contiguous=packed != call.tensors and self.passes(replace(call, tensors=packed)),
            without_bias=unbiased != call.tensors and self.passes(replace(call, tensors=unbiased)),
        )
        return None if found == Exempt() else found

    def _small_calls(self, call: Call, variants: Variants) -> Exempt:
        smaller = variants.smaller
        if not smaller or not self.passes(smaller[-1]):
            return Exempt()
        largest = smaller[bisect.bisect_left(smaller, True, hi=len(smaller) - 1, key=self.passes)]
        sides = zip(call.lead_shape, largest.lead_shape, variants.narrow, strict=True)
        limits = {
            str(axis - len(call.lead_shape)): short
            for axis, (long, short, narrow) in enumerate(sides)
            if short < long and not self._clears_a_side(narrow)
        }
        return Exempt(
            math.prod(largest.lead_shape),
            max(math.prod(each.shape) for each in largest.tensors.values()),
            limits,
        )

    def other_dtypes(
        self, call: Call, variants: Variants, exempt: Exempt | None
    ) -> Iterator[tuple[Call, Exempt | None]]:
        """Those that fail alike. They share the limit on sizes if they pass just under it."""
        under = next((each for each in variants.smaller if exempt and exempt.by_size(each)), None)
        for dtype in (each for each in DTYPES if each != call.dtype and call.dtype in DTYPES):
            if self.fails_alike(other := _in_dtype(call, dtype)):
                is_shared = exempt is not None and under is not None and self.passes(_in_dtype(under, dtype))
                yield other, exempt if is_shared else None


def working_routes(
    worker: TorchWorker, call: Call, routes: Collection[str], exempt: Exempt | None, small: Call
) -> dict[str, CaseReply]:
    """Those that did not fail, the fastest first. The CPU gets the whole call only if it is the last hope."""
    replies: dict[str, CaseReply] = {}
    for route in routes:
        is_spare = route == "cpu" and any(each.status == "ok" for each in replies.values())
        case = Case(_in_dtype(small, call.dtype) if is_spare else call, route, from_app=True, exempt=exempt)
        replies[route] = worker.run(case)
    usable = {
        route: reply for route, reply in replies.items() if reply.status not in (*BROKEN, "unsupported")
    }
    return dict(
        sorted(usable.items(), key=lambda each: (each[1].status != "ok", each[0] == "cpu", each[1].seconds))
    )
