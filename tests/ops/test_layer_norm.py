"""Layer norm and RMS norm: their routes, and the whole flow with torch's real kernel made to give NaN."""

import json

import pytest
import torch
from support import opinfo
from support.faults import Fault, broken
from support.policies import needs_wrapping
from support.processes import command, python, script

pytestmark = needs_wrapping
OPS = ("layer_norm", "rms_norm")
APP = """
import torch, xcompat
xcompat.configure(strict=True, routes={"rms_norm": "decomposed"})
tokens, norm = torch.randn(2, 9, 32), torch.nn.LayerNorm(32)
print(torch.allclose(norm(tokens).double(), norm.double()(tokens.double()), atol=1e-5))
"""


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_route_is_like_stock_torch(op, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA card")
    for route in opinfo.routes(op, device):
        assert opinfo.mismatches(op, route, device, ("float32", "float16"), names=op) == []


def test_a_broken_kernel_is_found_avoided_and_reproduced(tmp_path):
    environment = broken(tmp_path, Fault("aten::native_layer_norm", "nan")) | {"CUDA_VISIBLE_DEVICES": ""}
    assert script(APP, env=environment) == "True"
    (reproducer,) = json.loads(command("report", "--json", env=environment).stdout)["reproducers"]
    assert reproducer["title"] == "Layer norm on torch's own kernel gives wrong values"
    assert [python("-c", reproducer["script"], env=each).returncode for each in (environment, None)] == [1, 0]
