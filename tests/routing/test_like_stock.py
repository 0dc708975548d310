"""Rerouted and guarded calls work wherever stock ones do."""

import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.faults import FLASH
from support.policies import installed, needs_wrapping, randn, rerouted, spied
from torch.overrides import TorchFunctionMode

from xcompat.ops import QUIRKS

pytestmark = needs_wrapping
backends = pytest.importorskip("torch.nn.attention")
GUARDS = [quirk.id for quirk in QUIRKS]
NO_FLASH = [rerouted(op, "flash", "chunked", "math") for op in ("sdpa", "sdpa_backward")]


def attend(tokens):
    return F.scaled_dot_product_attention(tokens, tokens, tokens)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("shape", [(70000, 2, 8), (70000, 1, 2, 8), (1, 70000, 2, 8), (70000, 1, 1, 2, 8)])
def test_many_samples_in_any_rank(fast, shape):
    expected = attend(randn(*shape))
    with installed(fast=fast, guards=GUARDS):
        torch.testing.assert_close(attend(randn(*shape)), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decisions", [[], NO_FLASH], ids=["guarded", "rerouted"])
def test_batched_gradients(decisions):
    expected = torch.func.jacrev(attend)(randn(1, 2, 3, 8))
    with spied(FLASH) as seen, installed(*decisions, fast=True, guards=GUARDS):
        torch.testing.assert_close(torch.func.jacrev(attend)(randn(1, 2, 3, 8)), expected)
    assert bool(seen) != bool(decisions)


@pytest.mark.parametrize(("decisions", "offset"), [([], 1), (NO_FLASH, 0)], ids=["realigned", "rerouted"])
@pytest.mark.parametrize(
    "axes", [(0, 2, 1, 3), (1, 2, 0, 3), (0, 1, 2, 3)], ids=["batch first", "length first", "contiguous"]
)
def test_attention_has_stocks_strides(decisions, offset, axes):
    tokens = randn(192 + offset)[offset:].view(2, 6, 2, 8).permute(axes)
    expected = attend(tokens)
    with installed(*decisions, guards=GUARDS):
        torch.testing.assert_close(attend(tokens), expected, check_stride=True)


def test_a_guarded_result_can_be_saved():
    with installed(guards=GUARDS), warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        torch.save(attend(randn(1, 2, 4, 8, grad=True)), io.BytesIO())
    assert heard == []


def test_a_tuned_choice_yields_to_the_apps_block():
    tuned = rerouted("sdpa", "math", "flash", "math", source="tuned")
    with spied(FLASH) as seen, installed(tuned, fast=True), backends.sdpa_kernel(backends.SDPBackend.MATH):
        attend(randn(1, 2, 4, 8))
    assert seen == []


def test_a_bias_with_strides():
    operands = randn(2, 4, 4, 8, 8), randn(4, 4, 3, 3, 3), randn(8)[::2]
    expected = F.conv3d(*(each.double() for each in operands)).float()
    with installed(rerouted("conv3d", "onednn", "conv2d_slices")):
        torch.testing.assert_close(F.conv3d(*operands), expected, atol=1e-4, rtol=1e-4)


def test_a_function_mode_knows_the_functions():
    heard = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            heard.extend(
                name for name in ("conv2d", "scaled_dot_product_attention") if function is getattr(F, name)
            )
            return function(*args, **(kwargs or {}))

    image, weight = randn(1, 2, 4, 8), randn(2, 2, 1, 1)
    with installed(fast=True):
        attend(F.conv2d(image, weight))
        with Mode():
            attend(F.conv2d(image, weight))
    assert heard == ["conv2d", "scaled_dot_product_attention"]


@pytest.mark.filterwarnings("error")
def test_a_stand_in_does_not_bind_as_a_method():
    with installed(fast=True):
        layer = type("Layer", (), {"convolve": F.conv2d})()
        assert layer.convolve(randn(1, 2, 4, 4), randn(3, 2, 1, 1)).shape == (1, 3, 4, 4)


def test_the_compiler_leaves_the_router_alone_after_a_graph_break():
    def loop(tokens):
        for _ in range(2):
            tokens = F.scaled_dot_product_attention(tokens, tokens, tokens)
            torch._dynamo.graph_break()
        return tokens

    def frames():
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        torch.compile(loop, backend="eager")(randn(1, 2, 4, 8))
        return torch._dynamo.utils.counters["frames"]["total"]

    expected = frames()
    with installed(*NO_FLASH):
        assert frames() == expected


@pytest.mark.parametrize(
    "call", [attend, lambda image: F.conv2d(image, randn(2, 2, 1, 1))], ids=["sdpa", "conv"]
)
def test_a_gradient_that_is_left_undefined(call):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, first, second: first + second)
        backward = staticmethod(lambda _, gradient: (None, gradient))

    stopped, other = randn(1, 2, 4, 8, grad=True), randn(1, 2, 4, 8, grad=True)
    with installed(fast=True, guards=GUARDS):
        Stop.apply(call(stopped), other).sum().backward()
    assert (stopped.grad, other.grad.sum()) == (None, 64)


def test_a_call_on_another_device_is_not_cast():
    with installed(fast=True, guards=GUARDS), torch.autocast("cpu"):
        operands = *[randn(1, 2, 4, 8)] * 3, randn(4, 4) > 0
        found = [
            F.scaled_dot_product_attention(*(each.to(where) for each in operands))
            for where in ("cpu", "meta")
        ]
    assert [each.dtype for each in found] == [torch.bfloat16, torch.float32]
