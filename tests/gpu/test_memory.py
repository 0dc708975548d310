"""With memory short, a call is right or raises OutOfMemoryError, and no kernel takes the blame."""

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("stack", ["healthy", "no-runtime-engines"])
def test_calls_under_a_cap(rig, stack):
    before = rig.probe(stack)["policy"]
    assert rig.failures(stack, "xcompat", "memory", "--only", "capped", "--only", "filled") == {}
    assert rig.probe(stack)["policy"] == before


def test_a_probe_under_a_cap_blames_no_kernel(rig):
    report = rig.probe("healthy", PYTORCH_CUDA_ALLOC_CONF="per_process_memory_fraction:0.00001")
    statuses = {result["status"] for result in report["results"]}
    assert "inconclusive" in statuses
    assert statuses <= {"ok", "unsupported", "inconclusive"}
    assert rig.probe("healthy")["policy"]["decisions"] == []


@pytest.mark.parametrize("mode", ["xcompat", "unaware"], ids=["in the probe too", "in the app alone"])
def test_cudnn_create_fails(rig, mode):
    stock, protected = rig.together(
        lambda: rig.failures("create=fail", "stock", "memory", "--only", "uncapped"),
        lambda: rig.failures("create=fail", mode, "memory", "--only", "uncapped"),
    )
    assert protected == {}
    assert "CUDNN_STATUS_NOT_INITIALIZED" in stock["uncapped"]
    if mode == "xcompat":  # It lasts although the card has room, so it is a fault.
        assert "cudnn.enabled" in [flag["name"] for flag in rig.probe("create=fail")["policy"]["flags"]]
    else:  # The interposer stays loaded, so that the stack looks the same once the fault has passed.
        assert rig.probe("create=fail", CUDNN_FAULTS="")["policy"]["decisions"] == []
