"""The first call of an open subject, in this process's real torch. The verdicts are scripted."""

import contextlib
import io
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.policies import cpu_policy, needs_wrapping, randn, rerouted, routed_by, spied
from torch.nn import functional as F

from xcompat.ops import DTYPES, OPS, private
from xcompat.routing.install import Installation

pytestmark = [needs_wrapping, pytest.mark.filterwarnings("ignore:.*torch.jit")]
ONEDNN, FLASH = "aten::mkldnn_convolution", "aten::_scaled_dot_product_flash_attention_for_cpu"
IMAGE, WEIGHT = randn(2, 8, 12, 12), randn(8, 8, 3, 3)


@contextlib.contextmanager
def all_open(*faults, fast=True, seconds=0.0):
    """Yields the ops that were asked for. Each is settled in all dtypes, with its share of `faults`."""
    asked = []

    def policy():
        decisions = [each for listed in faults for each in listed if each.op in asked]
        pending = tuple(f"{op} {dtype}" for op in OPS for dtype in DTYPES if op not in asked)
        return cpu_policy(decisions, open={"cpu": pending})

    def examine(need):
        time.sleep(seconds)
        asked.extend(dict.fromkeys(op for _, op, _ in need.subjects))
        return policy()

    with routed_by(policy(), fast=fast, examine=examine):
        yield asked


@pytest.mark.parametrize("fast", [False, True])
def test_threads_wait_for_one_verdict_and_none_reaches_the_faulty_kernel(fast):
    right = F.conv2d(IMAGE, WEIGHT)
    faults = rerouted("conv2d", "onednn", "native")
    with (
        spied(ONEDNN) as reached,
        all_open(faults, fast=fast, seconds=0.1) as asked,
        ThreadPoolExecutor(4) as pool,
    ):
        outputs = list(pool.map(lambda _: F.conv2d(IMAGE, WEIGHT), range(40)))
    assert (asked, reached) == (["conv2d"], [])
    torch.testing.assert_close(outputs, [right] * 40, atol=1e-4, rtol=1e-4)


def test_a_later_verdict_on_a_settled_op_closes_its_lane():
    late = [
        replace(each, op=op) for op in ("conv2d", "conv1d") for each in rerouted("conv1d", "onednn", "native")
    ]
    policies = iter([cpu_policy(late)])
    first = cpu_policy(open={"cpu": ("conv1d float32",)})
    with spied(ONEDNN) as reached, contextlib.ExitStack() as steps:
        steps.callback(Installation(first, fast=True, examine=lambda need: next(policies)).undo)
        for _ in range(3):
            F.conv2d(IMAGE, WEIGHT)
        F.conv1d(IMAGE[:, :, 0], WEIGHT[:, :, 0])
        F.conv2d(IMAGE, WEIGHT)
    assert len(reached) == 3


def _convolution():
    return torch.nn.Conv2d(8, 8, 3).requires_grad_(False)


@pytest.mark.parametrize("way", ["traced earlier", "loaded", "a function", "traced now", "direct"])
def test_no_way_past_the_fast_path_reaches_an_untested_kernel(way):
    traced, file = torch.jit.trace(_convolution(), IMAGE), io.BytesIO()
    function = torch.jit.trace(lambda image: F.conv2d(image, WEIGHT), IMAGE)
    torch.jit.save(traced, file)
    geometry = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    run = {
        "traced earlier": lambda: traced(IMAGE),
        "loaded": lambda: torch.jit.load(io.BytesIO(file.getvalue()))(IMAGE),
        "a function": lambda: function(IMAGE),
        "traced now": lambda: torch.jit.trace(_convolution(), IMAGE)(IMAGE),
        "direct": lambda: torch._convolution(IMAGE, WEIGHT, None, *geometry, False, False, True, True),
    }[way]
    doors = [vars(owner)[name] for owner, name in private.ways_past_convolution()]
    with spied(ONEDNN) as reached, all_open(rerouted("conv2d", "onednn", "native")) as asked:
        assert run().shape == (2, 8, 10, 10)
    assert reached == [] and not any(OPS[op].is_gradient for op in asked)
    assert doors == [vars(owner)[name] for owner, name in private.ways_past_convolution()]


def test_a_direct_call_of_cudnn_waits_for_the_verdicts():
    with all_open() as asked, pytest.raises(NotImplementedError, match="CPU"):
        torch.cudnn_convolution(IMAGE, WEIGHT, [0, 0], [1, 1], [1, 1], 1, False, False, True)
    assert {"conv2d", "conv3d"} <= set(asked)


@pytest.mark.parametrize("op", ["layer_norm", "group_norm"])
def test_a_healthy_norm_is_let_go_and_its_faulty_gradient_is_still_avoided(op):
    def gradients():
        image, scale = randn(2, 8, 8, grad=True), randn(8, grad=True)
        output = F.layer_norm(image, [8], scale) if op == "layer_norm" else F.group_norm(image, 2, scale)
        return torch.autograd.grad(output, [image, scale], randn(2, 8, 8).flip(0))

    right, faults = gradients(), rerouted(f"{op}_backward", "native", "decomposed")
    with spied(f"aten::native_{op}_backward") as reached, all_open(faults) as asked:
        assert private._has_kernel(f"aten::{op}", "CPU")
        F.layer_norm(IMAGE, [12]) if op == "layer_norm" else F.group_norm(IMAGE, 2)
        assert asked == [op] and not private._has_kernel(f"aten::{op}", "CPU")
        for _ in ("the pass that asks", "a later one"):
            torch.testing.assert_close(gradients(), right)
    assert (asked, reached) == ([op, f"{op}_backward"], [])


def test_compiled_code_gets_the_verdict_while_it_is_traced():
    def attend(heads):
        return F.scaled_dot_product_attention(heads, heads, heads) + 1

    right, faults = attend(IMAGE), rerouted("sdpa", "flash", "chunked")
    with spied(FLASH) as reached, all_open(faults) as asked:
        torch.testing.assert_close(torch.compile(attend, backend="aot_eager", fullgraph=True)(IMAGE), right)
    assert (asked, reached) == (["sdpa", "matmul"], [])


@pytest.mark.parametrize("is_tested", [True, False], ids=["with room", "on a full card"])
def test_our_own_routes_are_asked_for_once_torchs_have_refused(is_tested):
    needs, right = [], F.conv2d(IMAGE, WEIGHT)
    first, then = (
        replace(cpu_policy(spared=spared), verified={"cpu": {"conv2d float32": routes}})
        for spared, routes in (({"cpu": ("conv2d float32",)}, ("onednn",)), ({}, ("onednn", "matmul")))
    )

    def examine(need):
        needs.append(need[:2])
        return then if is_tested else first

    refusal = RuntimeError("GET was unable to find an engine")
    with spied(ONEDNN, lambda image, *_: len(image) == 2 and refusal), contextlib.ExitStack() as steps:
        steps.callback(Installation(first, examine=examine).undo)
        F.conv2d(IMAGE.repeat(2, 1, 1, 1), WEIGHT)
        assert needs == []
        with pytest.warns(UserWarning, match="now use matrix products"):
            torch.testing.assert_close(F.conv2d(IMAGE, WEIGHT), right, atol=1e-4, rtol=1e-4)
    assert needs == [((("cpu", "conv2d", "float32"),), True)]
