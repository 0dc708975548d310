"""How far from float64 a right result may be, relative to its largest value."""

from __future__ import annotations

from xcompat.calls import Call

_TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 1e-2, "bfloat16": 5e-2}
_WITH_TF32 = 5e-3
_LONG_CHAINS = {"rnn": 2.0, "grid_sample": 2.0}
"""These round more often between input and output."""


def tolerance(call: Call) -> float:
    usual = _TOLERANCES.get(call.dtype, _TOLERANCES["float32"])
    if call.dtype == "float32" and call.device != "cpu":
        usual = _WITH_TF32
    return usual * _LONG_CHAINS.get(call.op.removesuffix("_backward"), 1.0)
