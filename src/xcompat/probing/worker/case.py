"""Run one call on one route, twice, and compare both results with float64."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from xcompat import failures
from xcompat.calls import Call
from xcompat.ops import FUSED_ATTENTION, private
from xcompat.probing.tasks import AS_THE_APP, Case, CaseReply
from xcompat.probing.tolerances import tolerance
from xcompat.probing.worker.prepared_call import PreparedCall, Unavailable
from xcompat.probing.worker.verdicts import difference, verdict_on
from xcompat.process.server import note

_KEPT_TRIALS, _LARGEST_KEPT = 1024, 1 << 17
_trials: dict[tuple[str, int], PreparedCall] = {}


def _trial(call: Call) -> PreparedCall:
    """Routes share a call's operands and reference."""
    key = repr(call), threading.get_ident()
    trial = _trials.get(key) or PreparedCall(call)
    size = trial.call.repeats * max(math.prod(spec.shape) for spec in trial.call.tensors.values())
    if size <= _LARGEST_KEPT and len(_trials) < _KEPT_TRIALS:
        _trials[key] = trial
    return trial


@contextlib.contextmanager
def _only(backend: str | None, op: str) -> Iterator[None]:
    """Set the flags as an app does that asks for one backend."""
    if backend is None:
        wanted = {}
    elif op.startswith("sdpa"):
        wanted = {f"sdpa.{name}": name == backend for name in (*FUSED_ATTENTION, "math")}
    else:
        wanted = dict.fromkeys(("cudnn.enabled", "onednn.enabled"), backend != "native")
    before = {name: private.get_flag(name) for name in wanted}
    try:
        for name, value in wanted.items():
            private.set_flag(name, value)
        yield
    finally:
        for name, value in before.items():
            private.set_flag(name, value)


def _judge(trial: PreparedCall, outputs: list[list[Any]], slack: float) -> CaseReply:
    note("reference")
    try:
        expected = trial.expected
    except Exception as error:
        return CaseReply("inconclusive", f"no float64 reference: {failures.first_line(error)}")
    gaps = [
        (difference(got, right, trial.call.repeats), index)
        for output in outputs
        for index, (got, right) in enumerate(zip([*output, *[None] * len(expected)], expected, strict=False))
        # torch may leave a gradient of nothing but zeros undefined.
        if right is not None and not (index and got is None and not right.any())
    ]
    gap, index = max(gaps, default=(0.0, 0))
    if gap <= tolerance(trial.call) * slack:
        return CaseReply(error=gap)
    if math.isinf(gap):
        return CaseReply("wrong", f"result {index} is NaN, infinite or missing")
    return CaseReply("wrong", f"result {index} is off by {gap:.2g} of its largest value", error=gap)


def _examine(trial: PreparedCall, task: Case) -> CaseReply:
    route, within = task.route, task.within
    outputs, seconds = [], []
    with _only(within, trial.call.op):
        args = trial.args
        try:
            taken = trial.operation.taken(args)
        except RuntimeError as error:
            return CaseReply("unsupported", failures.first_line(error))
        if within not in (None, taken) or (route != AS_THE_APP and not trial.operation.offers(route, args)):
            return CaseReply("unsupported", taken=taken)
        for _ in range(task.runs):
            started = time.perf_counter()
            outputs.append(trial.run(route, args, taken))
            trial.synchronize()
            seconds.append(time.perf_counter() - started)
    return replace(
        _judge(trial, outputs, task.slack), taken=taken, first_seconds=seconds[0], seconds=seconds[-1]
    )


def run(task: Case) -> CaseReply:
    try:
        return _examine(_trial(task.call), task)
    except Unavailable as error:
        return CaseReply("unsupported", str(error))
    except Exception as error:
        return verdict_on(error, task.call.device, CaseReply)
    finally:
        if task.call.repeats > 1 and task.call.device != "cpu":  # Other workers may share the card.
            with contextlib.suppress(RuntimeError):
                torch.cuda.empty_cache()
