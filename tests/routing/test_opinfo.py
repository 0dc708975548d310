"""A share of torch's own samples on every route. tests/gpu/test_opinfo.py runs them all."""

import pytest
from support import opinfo
from support.policies import needs_wrapping

from xcompat.ops.attention import routes as attention
from xcompat.ops.convolution import routes as convolution

pytestmark = needs_wrapping
DTYPES = ("float32", "bfloat16")


@pytest.mark.parametrize(
    ("op", "route"), [(op, each) for op in opinfo.SAMPLES for each in opinfo.routes(op, "cpu")]
)
def test_a_route_is_like_stock_torch(op, route):
    assert opinfo.mismatches(op, route, "cpu", DTYPES, most=16 if op == "conv2d" else 6) == []


@pytest.mark.parametrize(
    ("op", "route"), [("conv2d", "matmul"), ("conv_transpose2d", "forward_conv"), ("sdpa", "chunked")]
)
def test_also_in_pieces(op, route, monkeypatch):
    for module, name in (
        (convolution, "COLUMN_BYTES"),
        (convolution, "COPY_BYTES"),
        (attention, "SCORE_BYTES"),
    ):
        monkeypatch.setattr(module, name, 512)
    assert opinfo.mismatches(op, route, "cpu", DTYPES[:1], most=4) == []


def test_a_route_with_other_strides_is_noticed(monkeypatch):
    monkeypatch.setattr("xcompat.ops.norms.operation.BatchNorm.layout", lambda *_: lambda output: output)
    assert "strides" in opinfo.mismatches("batch_norm", "decomposed", "cpu", DTYPES[:1], most=6)[0]
