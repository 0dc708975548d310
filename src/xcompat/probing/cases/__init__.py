"""The calls that the probe makes: the apps' kinds of call, at small sizes."""

from __future__ import annotations

from dataclasses import replace

from xcompat.calls import Call
from xcompat.detection.model import Device
from xcompat.ops import OPS
from xcompat.ops.attention import cases as attention
from xcompat.ops.cases import with_gradients
from xcompat.ops.convolution import cases as convolution
from xcompat.probing.cases import neighbours


def cases_for(op: str, dtype: str, device: Device) -> dict[str, Call]:
    """By name, the most common kind of call first."""
    forward = OPS[op].follows or op
    if op.startswith("conv"):
        cases = convolution.cases(op, dtype, device.name)
    elif forward == "sdpa":
        cases = attention.cases(dtype)
    else:
        cases = neighbours.CASES[forward](dtype)
    if forward != op:
        cases = {name: with_gradients(call) for name, call in cases.items()}
    return {name: replace(call, device=device.id or "cpu") for name, call in cases.items()}
