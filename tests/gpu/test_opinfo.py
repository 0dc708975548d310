"""All of torch's own samples on every route."""

import pytest
from support import opinfo

from xcompat.ops import DTYPES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", opinfo.SAMPLES)
def test_every_route_is_like_stock_torch(op, dtype):
    found = {route: opinfo.mismatches(op, route, "cuda", (dtype,)) for route in opinfo.routes(op, "cuda")}
    assert {route: (len(listed), listed[:3]) for route, listed in found.items() if listed} == {}
