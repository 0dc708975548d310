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


@pytest.mark.parametrize("dtype", ["float16", "float32"])  # The interpreter cannot multiply bfloat16.
def test_values(dtype):
    tests = str(Path(__file__).parents[1])
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join([tests, *sys.path])}
    command = [sys.executable, "-m", "support.kernel_cases", "cpu", dtype]
    errors = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert set(errors[dtype]) == {*ATTENTION, *CONVOLUTION}
    assert {name: error for name, error in errors[dtype].items() if not error < ROUNDING[dtype]} == {}
