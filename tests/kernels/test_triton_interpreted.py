"""The Triton kernels in Triton's interpreter, against float64."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.kernel_cases import ATTENTION, CONVOLUTION, ROUNDING
from support.triton_target import needs_triton

pytestmark = needs_triton


def interpreted(*arguments):
    tests = str(Path(__file__).parents[1])
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join([tests, *sys.path])}
    return subprocess.check_output([sys.executable, "-m", *arguments], env=environment, text=True)


@pytest.mark.parametrize("dtype", ["float16", "float32"])  # The interpreter cannot multiply bfloat16.
def test_values(dtype):
    errors = json.loads(interpreted("support.kernel_cases", "cpu", dtype))[dtype]
    assert set(errors) == {*ATTENTION, *CONVOLUTION}
    assert {name: error for name, error in errors.items() if not error < ROUNDING[dtype]} == {}


def test_the_routes_give_stocks_values_strides_and_gradients_however_the_app_runs():
    assert interpreted("support.triton_routes").splitlines() == [
        *(f"{way} _attend _convolve" for way in ("eager", "autocast", "compiled")),
        "tangent _convolve",
    ]
