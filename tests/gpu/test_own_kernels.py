import importlib.util

import pytest
from support.triton_target import needs_triton

pytestmark = [pytest.mark.gpu, needs_triton]


def test_the_kernels_are_right(rig):
    assert rig.failures("healthy", "stock", "own_kernels") == {}


def test_a_healthy_probe_leaves_triton_out(rig):
    assert "triton" not in {result["route"] for result in rig.probe("healthy")["results"]}


@pytest.mark.parametrize(("stack", "broken"), [("healthy", set()), ("no-libraries", {"xformers"})])
def test_the_apps_attention_packages(rig, stack, broken):
    if not all(map(importlib.util.find_spec, ("sageattention", "xformers"))):
        pytest.skip("needs sageattention and xformers")
    stock, protected = rig.stock_and_protected(stack, "attention_packages")
    assert protected == {}
    assert set(stock) == {"sage_with_a_head_that_it_refuses", *broken}
