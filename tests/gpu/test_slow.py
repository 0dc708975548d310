"""A slow route is a fault, and noise is not."""

import pytest

pytestmark = pytest.mark.gpu


def test_ten_healthy_probes_give_one_policy(rig):
    policies = [rig.probe("healthy", "--refresh")["policy"] for _ in range(10)]
    reasons = [[decision["reason"] for decision in policy["decisions"]] for policy in policies]
    assert policies == policies[:1] * 10, reasons


# torch creates a variant pack (16) for every call, and a backward-data operation (12) for every new shape.
@pytest.mark.parametrize("stack", ["16=delay:20", "12=delay:200"])
def test_a_delayed_descriptor_is_routed_around(rig, stack):
    report = rig.probe(stack)
    slow = {(result["op"], result["route"]) for result in report["results"] if result["status"] == "slow"}
    assert ("conv_transpose2d", "cudnn") in slow
    stock, protected = rig.stock_and_protected(stack, "delayed")
    assert protected == {}
    assert "it met the delay" in stock["avoids_the_delay"]
