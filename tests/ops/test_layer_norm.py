"""Layer norm and RMS norm: their routes, and the whole flow with torch's real kernel made to give NaN."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import opinfo
from support.faults import Fault, broken
from support.policies import needs_wrapping
from support.processes import command, python, script

from xcompat.calls import Call
from xcompat.ops import tolerance
from xcompat.ops.operation import dtype_name, operation_for

pytestmark = needs_wrapping
OPS = ("layer_norm", "rms_norm")
DEVICES = ("cpu", pytest.param("cuda", marks=pytest.mark.gpu))
APP = """
import torch, xcompat
xcompat.configure(strict=True, routes={"rms_norm": "decomposed"})
tokens, norm = torch.randn(2, 9, 32), torch.nn.LayerNorm(32)
print(torch.allclose(norm(tokens).double(), norm.double()(tokens.double()), atol=1e-5))
"""


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("device", DEVICES)
def test_every_route_is_like_stock_torch(op, device):
    for route in opinfo.routes(op, device):
        assert opinfo.mismatches(op, route, device, ("float32", "float16"), names=op) == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("epsilon", [1e-5, 1e-6, 1e-12])
@pytest.mark.parametrize("shape", [[640], [20, 32]])
@torch.no_grad()
def test_group_norms_kernel_takes_only_the_calls_that_it_gets_right(device, dtype, epsilon, shape):
    torch.manual_seed(0)
    tokens, weight, bias = (torch.randn(each).to(device, dtype) for each in ([2, 2100, *shape], shape, shape))
    tokens[0, 0], tokens[0, 1] = 0, tokens[0, 1] / 1000  # Rows in which epsilon counts.
    right = F.layer_norm(tokens.cpu().double(), shape, weight.cpu().double(), bias.cpu().double(), epsilon)
    operation = operation_for("aten::layer_norm", device)
    args = operation.parse((tokens, shape, weight, bias, epsilon), {})
    route = next(operation.candidates(args, "native", ("group_norm", "decomposed"), {"native"}, rank=False))
    assert (route == "group_norm") == (shape == [640] and (dtype, epsilon) != (torch.float16, 1e-12))
    found = operation.run(route, args, "native")
    allowed = tolerance(Call("layer_norm", "", dtype_name(dtype), {}))
    assert (found.cpu() - right).abs().max() < allowed * right.abs().max()


@pytest.mark.parametrize(
    ("op", "route", "size"), [("layer_norm", "group_norm", [8]), ("group_norm", "decomposed", 2)]
)
def test_a_frozen_models_result_takes_a_parameter_in_place(op, route, size):
    offset = torch.ones(8, requires_grad=True)
    operation = operation_for(f"aten::{op}", "cpu")
    with torch.no_grad():
        features = operation.run(route, operation.parse((torch.randn(3, 4, 8), size), {}), "native")
    features.add_(offset).sum().backward()
    assert offset.grad.tolist() == [12] * 8


def test_a_broken_kernel_is_found_avoided_and_reproduced(tmp_path):
    environment = broken(tmp_path, Fault("aten::native_layer_norm", "nan")) | {"CUDA_VISIBLE_DEVICES": ""}
    assert script(APP, env=environment) == "True"
    (reproducer,) = json.loads(command("report", "--json", env=environment).stdout)["reproducers"]
    assert reproducer["title"] == "Layer norm on torch's own kernel gives wrong values"
    assert [python("-c", reproducer["script"], env=each).returncode for each in (environment, None)] == [1, 0]
