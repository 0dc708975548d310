"""A model that dies on a broken stack without xcompat matches float64 with it."""

import os

import pytest
from filelock import FileLock
from support.stacks import BROKEN, DESCRIPTOR_TYPES

pytestmark = pytest.mark.gpu


def test_a_healthy_stack_raises_no_alarm(rig):
    report = rig.probe("healthy")
    assert report["policy"]["decisions"] == []
    assert [result for result in report["results"] if result["status"] in ("crash", "hang", "slow")] == []
    sound = {
        result["op"] for result in report["results"] if (result["route"], result["status"]) == ("cudnn", "ok")
    }
    assert sound >= {"conv2d", "conv_transpose2d", "conv2d_backward_data", "sdpa", "sdpa_backward"}
    assert rig.stock_and_protected("healthy", "model") == [{}, {}]


@pytest.mark.parametrize("stack", BROKEN)
def test_a_training_step_survives_from_a_cold_start(rig, stack):
    stock, protected = rig.stock_and_protected(stack, "model")
    assert protected == {}
    assert stock, "the stack does not break stock torch"


@pytest.mark.parametrize("stack", ["12=abort", "no-nvrtc-builtins", "no-forward-engines", "no-libraries"])
def test_routes_hold_however_the_app_runs(rig, stack):
    stock, protected = rig.stock_and_protected(stack, "contexts")
    assert protected == {}
    assert set(stock) >= {"threads", "autocast", "script", "cuda_graph", "compiled", "flag_resets"}


@pytest.mark.parametrize("check", ["trace", "compiled", "cuda_graph", "direct_calls"])
def test_an_op_is_tested_in_time_however_the_app_first_reaches_it(rig, check):
    assert rig.failures("12=abort", "xcompat", "contexts", "--only", check) == {}


def test_an_app_that_only_infers_tests_no_gradient(rig):
    assert rig.failures("12=abort", "xcompat", "contexts", "--only", "inference_mode") == {}
    listing = "import xcompat; print(*{each.op for each in xcompat.configure(strict=True).report.results})"
    tested = rig.python("12=abort", "-c", listing).stdout.split()
    assert "conv_transpose2d" in tested and not [op for op in tested if "backward" in op]


@pytest.fixture
def used_types(rig, tmp_path_factory):
    """The descriptor types that the model makes stock torch create, logged once for all workers."""
    folder = tmp_path_factory.getbasetemp()
    log = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "descriptors.log"
    with FileLock(f"{log}.lock"):
        if not log.exists():
            assert rig.failures("healthy", "stock", "model", log=log) == {}
    used = log.read_text().split()
    assert {"10", "11", "12"} <= set(used) <= {"create", *map(str, DESCRIPTOR_TYPES)}
    return used


@pytest.mark.parametrize("mode", ["abort", "fail", "hang"])
@pytest.mark.parametrize("kind", DESCRIPTOR_TYPES)
def test_the_model_survives_any_descriptor(rig, used_types, tmp_path, kind, mode):
    if str(kind) not in used_types:
        pytest.skip("torch does not create this descriptor type")
    stack, log = f"{kind}={mode}", tmp_path / "reached.log"
    limit = 20 if mode == "hang" else 120
    stock, protected = rig.together(
        lambda: rig.failures(stack, "stock", "model", "--limit", limit, log=log),
        lambda: rig.failures(stack, "xcompat", "model", XCOMPAT_TIMEOUT="5"),
    )
    assert protected == {}
    assert str(kind) in log.read_text().split(), "stock torch never reached the fault"
    if mode != "fail":
        assert stock == {"forward_and_backward": "SIGABRT" if mode == "abort" else "SIGALRM"}
    elif not stock:
        pytest.skip("the model is right with xcompat, but stock torch also does without this type")
