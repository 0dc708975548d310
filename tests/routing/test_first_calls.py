"""An op's routes load at its first call, wherever and however the app makes that."""

import contextlib
import os
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.faults import CONV, FLASH
from support.policies import cpu_policy, installed, needs_wrapping, randn, rerouted, routed_by, spied
from support.processes import script

from xcompat import XcompatWarning
from xcompat.ops import operation, private
from xcompat.routing import gate
from xcompat.routing.flags import Flags
from xcompat.routing.on_demand import GrowingRules

pytestmark = needs_wrapping
REFUSAL = "GET was unable to find an engine to execute this computation"
PRELUDE = """
import sys, torch, torch.nn.functional as F
from support.faults import CONV, FLASH
from support.policies import installed, randn, rerouted, spied

image, weight = randn(2, 8, 32, 32), randn(8, 8, 3, 3)
def model(image, weight):
    tokens = F.conv2d(image, weight, padding=1) / 8
    return F.scaled_dot_product_attention(tokens, tokens, tokens)
right = model(image.double(), weight.double()).float()
bans = rerouted("conv2d", "onednn", "native"), rerouted("sdpa", "flash", "chunked")
"""


def in_a_new_process(code):
    return script(PRELUDE + textwrap.dedent(code), cwd=Path(__file__).parents[1])


def test_only_the_families_that_are_called_load_their_routes():
    code = """
        def loaded():
            return sorted(each for each in sys.modules if each.startswith("xcompat.") and each.endswith(".operation"))
        with installed(fast=True, guards=["interpolate-index-limit"]):
            print(loaded())
            F.conv2d(image, weight)
            print(loaded())
    """
    assert in_a_new_process(code).splitlines() == [
        "[]",
        "['xcompat.ops.convolution.operation', 'xcompat.ops.operation']",
    ]


@pytest.mark.parametrize(
    "first_call",
    [
        "torch.compile(model, backend='aot_eager', fullgraph=True)(image, weight)",
        "torch.jit.trace(model, (image, weight))(image, weight)",
        "make_fx(model, tracing_mode='fake')(image, weight)(image, weight)",
        "list(ThreadPoolExecutor(8).map(model, [image] * 8, [weight] * 8))[-1]",
    ],
    ids=["compiled", "traced", "faked", "threads"],
)
@pytest.mark.parametrize(
    ("bans", "reached"), [("bans", "False False"), ("()", "True True")], ids=["banned", "healthy"]
)
def test_the_first_call_of_a_process_finds_its_routes(first_call, bans, reached):
    code = f"""
        import warnings
        from concurrent.futures import ThreadPoolExecutor
        from torch.fx.experimental.proxy_tensor import make_fx
        with spied(CONV) as convolved, spied(FLASH) as attended, installed(*{bans}, fast=True):
            with warnings.catch_warnings(record=True) as said:
                torch.testing.assert_close({first_call}, right, atol=1e-3, rtol=0)
            assert not [each for each in said if "xcompat" in str(each.message)], said
            assert "xcompat.routing.router" in sys.modules
            print(bool(convolved), bool(attended))
    """
    assert in_a_new_process(code) == reached


@pytest.fixture(params=[False, True], ids=["routed", "fast"])
def fast(request):
    return request.param


@contextlib.contextmanager
def routes_missing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "xcompat.routing.router", None)
        yield


def convolve():
    return F.conv2d(randn(2, 8, 32, 32), randn(8, 8, 3, 3))


def attend():
    return F.scaled_dot_product_attention(*[randn(2, 4, 8, 8)] * 3)


@pytest.mark.parametrize("call", [convolve, attend])
def test_routes_that_cannot_be_loaded_leave_the_call_to_torch_with_one_warning(call, fast):
    right = call()
    with installed(fast=fast), routes_missing():
        with pytest.warns(XcompatWarning, match="unprotected.*restart the app") as said:
            assert all(torch.equal(call(), right) for _ in range(3))
        assert len(said) == 1
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(lambda _: torch.equal(call(), right), range(32)))


def test_a_ban_stands_when_xcompats_files_go_before_the_first_call(fast):
    bans = rerouted("conv2d", "onednn", "native"), rerouted("sdpa", "flash", "chunked")
    with spied(CONV) as convolved, spied(FLASH) as attended, installed(*bans, fast=fast), routes_missing():
        convolve(), attend()
    assert convolved == attended == []


def test_a_learned_route_stands_when_xcompats_files_go_before_the_first_call():
    code = """
        with installed(rerouted("aten::sigmoid", "native", "float64")):
            sys.modules.setdefault("xcompat.ops.generic_routes", None)
            print(torch.equal(torch.sigmoid(image), torch.sigmoid(image.double()).float()))
    """
    assert in_a_new_process(code) == "True"


@pytest.mark.parametrize("comes_late", [False, True])
def test_a_family_that_cannot_be_loaded_lifts_no_other_ban(comes_late, fast, monkeypatch):
    policy = cpu_policy(rerouted("topk", "native", "decomposed"), rerouted("conv2d", "onednn", "native"))
    make = operation.operation_for
    monkeypatch.setattr(
        operation,
        "operation_for",
        lambda function, *rest: 1 / 0 if "topk" in function else make(function, *rest),
    )
    with spied(CONV) as convolved, contextlib.ExitStack() as stack:
        with pytest.warns(XcompatWarning, match="unprotected"):
            installation = stack.enter_context(routed_by(cpu_policy() if comes_late else policy, fast=fast))
            convolve(), convolved.clear()
            installation.adopt(policy)
        convolve()
        assert torch.topk(torch.tensor([1.0, 3.0, 2.0]), 2).values.tolist() == [3.0, 2.0]
    assert convolved == []


def test_routes_are_not_loaded_while_other_threads_are_held_back(monkeypatch):
    intervals, make = [], operation.operation_for
    monkeypatch.setattr(
        operation,
        "operation_for",
        lambda *arguments: intervals.append(sys.getswitchinterval()) or make(*arguments),
    )
    with installed() as installation:
        installation.adopt(cpu_policy(rerouted("topk", "native", "decomposed")))
    assert intervals == [sys.getswitchinterval()]


def test_routes_are_loaded_again_after_a_while(fast, monkeypatch):
    right = convolve()
    with spied(CONV, lambda *_: RuntimeError(REFUSAL) if is_broken else None), installed(fast=fast):
        is_broken = False
        with routes_missing(), pytest.warns(XcompatWarning, match="unprotected"):
            convolve()
        is_broken = True
        with pytest.raises(RuntimeError, match=REFUSAL):
            convolve()
        monkeypatch.setattr(gate, "_SECONDS_BEFORE_LOADING_AGAIN", 0)
        with pytest.warns(XcompatWarning, match="refused"):
            torch.testing.assert_close(convolve(), right, atol=1e-4, rtol=0)


def test_threads_that_make_the_first_call_together_share_a_router(monkeypatch):
    policy, make = cpu_policy(), operation.operation_for
    monkeypatch.setattr(operation, "operation_for", lambda *arguments: time.sleep(0.1) or make(*arguments))
    shared = gate.Gate("aten::topk", "cpu", private.current_kernel, GrowingRules(policy), Flags(policy), None)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: shared.router(), range(2))
    assert first is second is not None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_while_a_thread_loads_routes_can_call_the_op():
    code = """
        import os, signal, threading, time
        torch.set_num_threads(1)
        parent, is_loading = os.getpid(), threading.Event()

        def slow_disk(event, arguments):
            if event == "import" and arguments[0] == "xcompat.ops.route" and os.getpid() == parent:
                is_loading.set()
                time.sleep(0.5)

        with installed():
            sys.addaudithook(slow_disk)
            threading.Thread(target=F.conv2d, args=(image, weight)).start()
            assert is_loading.wait(30)
            if not (child := os.fork()):
                signal.alarm(30)
                F.conv2d(image, weight)
                os._exit(0)
            print(os.waitpid(child, 0)[1])
    """
    assert in_a_new_process(code) == "0"


def test_a_gradient_that_loads_late_builds_on_torchs_forward_kernel_and_not_on_the_gate(monkeypatch):
    made, make = {}, operation.operation_for
    monkeypatch.setattr(
        operation, "operation_for", lambda function, *rest: made.setdefault(function, make(function, *rest))
    )
    with installed():
        F.conv2d(randn(2, 8, 32, 32, grad=True), randn(8, 8, 3, 3)).sum().backward()
    assert made["aten::convolution_backward"].forward.original is made["aten::_convolution"].original


def test_an_app_that_passes_for_another_runtime_does_not_rename_the_library(monkeypatch):
    library = operation.operation_for("aten::_convolution", "cuda").library
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.version, "cuda", None if library == "cudnn" else "12.8")
    assert operation.operation_for("aten::_convolution", "cuda").library == library


def test_without_torchs_own_kernel_only_an_op_that_can_do_without_it_is_intercepted(monkeypatch):
    """A stand-in for torch before 2.9, where an override hides the kernel."""
    overridden, bans = [], [rerouted(op, "native", "float64") for op in ("topk", "aten::sigmoid")]
    monkeypatch.setattr(private, "CAN_WRAP_KERNELS", False)
    monkeypatch.setattr(private, "override", lambda function, *_: overridden.append(function) or bool)
    with installed(*bans):
        assert "aten::topk" in overridden and "aten::sigmoid" not in overridden


def test_without_torchs_own_kernel_an_op_whose_routes_cannot_be_loaded_is_not_intercepted(monkeypatch):
    """The same stand-in."""
    right = torch.mm(randn(4, 9), randn(9, 3))
    monkeypatch.setattr(private, "CAN_WRAP_KERNELS", False)
    with (
        routes_missing(),
        pytest.warns(XcompatWarning, match="unprotected"),
        installed(guards=["product-row-limit"]),
    ):
        assert torch.equal(torch.mm(randn(4, 9), randn(9, 3)), right)
