"""An op's routes load at its first call, wherever and however the app makes that."""

import contextlib
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.policies import cpu_policy, installed, needs_wrapping, randn, rerouted
from support.processes import script

from xcompat import XcompatWarning
from xcompat.ops import operation, private
from xcompat.routing.flags import Flags
from xcompat.routing.gate import Gate
from xcompat.routing.on_demand import GrowingRules

pytestmark = needs_wrapping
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
        with installed(*bans, fast=True, guards=["interpolate-index-limit"]):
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
def test_the_first_call_of_a_process_keeps_off_a_banned_kernel(first_call):
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        from torch.fx.experimental.proxy_tensor import make_fx
        with spied(CONV) as convolved, spied(FLASH) as attended, installed(*bans, fast=True):
            torch.testing.assert_close({first_call}, right, atol=1e-3, rtol=0)
            print(len(convolved), len(attended))
    """
    assert in_a_new_process(code) == "0 0"


@pytest.mark.parametrize("fast", [False, True])
def test_routes_that_cannot_be_loaded_leave_the_call_to_torch_with_one_warning(fast, monkeypatch):
    calls = {
        "aten::_convolution": lambda: F.conv2d(randn(2, 4, 8, 8), randn(4, 4, 3, 3)),
        "aten::scaled_dot_product_attention": lambda: F.scaled_dot_product_attention(
            *[randn(2, 4, 8, 8)] * 3
        ),
        "aten::topk": lambda: torch.topk(randn(4, 9), 3).values,
    }
    right = {function: call() for function, call in calls.items()}
    with installed(rerouted("topk", "native", "decomposed"), fast=fast):
        monkeypatch.setitem(sys.modules, "xcompat.routing.router", None)
        for function, call in calls.items():
            with pytest.warns(XcompatWarning, match=f"its routes for {function}.*restart the app") as said:
                assert all(torch.equal(call(), right[function]) for _ in range(3))
            assert len(said) == 1


def test_threads_that_make_the_first_call_together_share_a_router(monkeypatch):
    policy, together, make = cpu_policy(), threading.Barrier(2), operation.operation_for

    def once_both_have_come(*arguments):
        with contextlib.suppress(threading.BrokenBarrierError):
            together.wait(1)  # Before Python 3.12 the second waits for the first.
        return make(*arguments)

    monkeypatch.setattr(operation, "operation_for", once_both_have_come)
    gate = Gate("aten::topk", "cpu", private.current_kernel, GrowingRules(policy), Flags(policy), None)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: gate.router, range(2))
    assert first is second is gate.router
