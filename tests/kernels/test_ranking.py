"""Which of its verified routes a GPU's call takes when torch's fast kernels are gone. The tensors are fake."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

from xcompat.ops.attention.kernels import Attention
from xcompat.ops.convolution.kernels import Conv
from xcompat.ops.memory import spare_bytes
from xcompat.ops.operation import operation_for


def on_gpu(*shape, dtype=torch.float16):
    with FakeTensorMode():
        return torch.empty(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize(
    ("head", "dtype", "verified", "first"),
    [
        (128, torch.float16, ["triton", "chunked"], "triton"),
        (512, torch.float16, ["triton", "chunked"], "chunked"),
        (160, torch.float32, ["triton", "chunked"], "chunked"),
        (128, torch.float16, ["chunked"], "chunked"),
        (128, torch.float16, ["flash", "triton", "chunked"], "math"),  # The app itself has asked for math.
    ],
)
def test_attention(head, dtype, verified, first):
    call = Attention(*[on_gpu(1, 2, 64, head, dtype=dtype)] * 3)
    operation = operation_for("aten::scaled_dot_product_attention", "cpu")
    assert operation.ranked(["math", *verified, "math"], call)[0] == first


@pytest.mark.parametrize(
    ("weight", "groups", "first"),
    [((64, 64, 3, 3), 1, "triton"), ((64, 64, 1, 1), 1, "native"), ((64, 1, 3, 3), 64, "native")],
)
@pytest.mark.parametrize("side", [16, 2048])
def test_convolution(weight, groups, first, side):
    conv = Conv(
        on_gpu(1, 64, side, side), on_gpu(*weight), None, [1, 1], [0, 0], [1, 1], False, [0, 0], groups
    )
    operation = operation_for("aten::_convolution", "cpu")
    assert operation.ranked(["native", "triton", "native", "matmul"], conv)[0] == first


def test_without_triton_the_route_objects_and_is_not_imported_before_it_is_asked():
    code = """
import sys, torch
from xcompat.ops.attention.kernels import Attention
from xcompat.ops.memory import spare_bytes
from xcompat.ops.operation import operation_for
operation = operation_for("aten::scaled_dot_product_attention", "cpu")
operation_for("aten::_convolution", "cpu")
print([name for name in sys.modules if name.endswith(("triton_launch", "triton_kernel"))])
sys.modules["triton"] = None
print(*operation.objections("triton", Attention(*torch.ones(3, 4, 8)), "math"))
"""
    loaded, objection = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert loaded == "[]"
    assert objection.startswith("Triton does not start")


@pytest.mark.parametrize(
    ("free", "cached", "expected"), [(8000, 0, 512), (700, 0, 256), (100, 500, 256), (1, 0, 16)]
)
def test_chunks_are_sized_to_the_free_memory(free, cached, expected, monkeypatch):
    readings = {
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": lambda _: (free << 20, 8192 << 20),
        "memory_reserved": lambda _: (1000 + cached) << 20,
        "memory_allocated": lambda _: 1000 << 20,
    }
    for name, reading in readings.items():
        monkeypatch.setattr(torch.cuda, name, reading)
    assert spare_bytes(torch.device("cuda"), 512 << 20) == expected << 20
