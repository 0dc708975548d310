"""Load an attention package, make one call of it, and compare the result with float64."""

from __future__ import annotations

import importlib

import torch

from xcompat import failures
from xcompat.ops import tolerance
from xcompat.ops.attention.packages import PACKAGES
from xcompat.probing.supervisor import Reply
from xcompat.probing.tasks import PackageCase
from xcompat.probing.worker.prepared_call import PreparedCall
from xcompat.probing.worker.verdicts import difference, verdict_on


def run(task: PackageCase) -> Reply:
    package, prepared = PACKAGES[task.package], PreparedCall(task.call)
    try:
        function = getattr(importlib.import_module(task.package), package.function)
    except Exception as error:
        return Reply("error", f"it does not load: {failures.first_line(error)}")
    try:
        (expected,) = prepared.expected  # First, since SageAttention changes the key in place.
        operands = (each.transpose(1, 2) if package.heads_inside else each for each in prepared.args[:3])
        with torch.no_grad():
            output = function(*operands)
        gap = difference(output.transpose(1, 2) if package.heads_inside else output, expected)
    except Exception as error:
        return verdict_on(error, task.call.device, Reply)
    if gap > tolerance(task.call) + package.tolerance:
        return Reply("wrong", f"off by {gap:.2g} of the largest value")
    return Reply()
