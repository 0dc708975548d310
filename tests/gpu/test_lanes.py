"""Under configure(), a healthy call has stock's bits at its first time and at every later one."""

import contextlib
import itertools
import math
from random import Random

import pytest
import torch
from support.operands import materialised
from support.policies import profiled
from torch.nn import functional as F

import xcompat
from xcompat.search import attention as drawn

pytestmark = pytest.mark.gpu
attention = pytest.importorskip("torch.nn.attention")


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def convolutions():
    image, weight = randn(2, 32, 24, 24), randn(32, 32, 3, 3)
    yield lambda: F.conv2d(image, weight, weight[:, 0, 0, 0], 2, 1)
    yield lambda: F.conv2d(image.contiguous(memory_format=torch.channels_last), weight, None, 2, 1)
    yield lambda: F.conv2d(image.float(), weight.float(), padding="same")
    yield lambda: F.conv2d(image, weight[:, :1], groups=32)
    yield lambda: F.conv1d(image[:, :, 0], weight[:, :, 0], dilation=2)
    yield lambda: F.conv2d(image, weight, weight[:, 0, 0, 0], dilation=3)
    yield lambda: F.conv_transpose2d(image, weight, None, 2, 1, 1)


def attentions():
    query, key = randn(2, 200, 4, 64).transpose(1, 2), randn(2, 77, 4, 64).transpose(1, 2)
    mask = randn(2, 1, 200, 77)
    yield lambda: F.scaled_dot_product_attention(query, key, key)
    yield lambda: F.scaled_dot_product_attention(query.contiguous(), query, query, is_causal=True, scale=0.2)
    yield lambda: F.scaled_dot_product_attention(query[..., :40], key[..., :40], key[..., :40])
    yield lambda: F.scaled_dot_product_attention(query.float(), key.float(), key.float())
    yield lambda: F.scaled_dot_product_attention(query, key, key, mask)
    yield lambda: F.scaled_dot_product_attention(query, key, key, mask > -1)
    yield lambda: F.scaled_dot_product_attention(query, key[:, :2], key[:, :2], enable_gqa=True)


def settings():
    backend = attention.SDPBackend
    yield contextlib.nullcontext
    yield lambda: torch.autocast("cuda")
    yield lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    yield lambda: torch.backends.cudnn.flags(enabled=False)
    yield lambda: attention.sdpa_kernel(
        [backend.FLASH_ATTENTION, backend.CUDNN_ATTENTION, backend.MATH], True
    )
    yield lambda: attention.sdpa_kernel([backend.EFFICIENT_ATTENTION, backend.MATH])
    yield contextlib.nullcontext


def test_healthy_calls_keep_their_bits():
    calls = [*convolutions(), *attentions()]

    def outputs(times):
        for (place, setting), (number, call) in itertools.product(enumerate(settings()), enumerate(calls)):
            with setting():
                yield (place, number), [call() for _ in range(times)]

    dict(outputs(1))  # torch settles its order of backends at the first call.
    expected = {name: found * 4 for name, found in outputs(1)}
    xcompat.configure(strict=True)
    torch.testing.assert_close(dict(outputs(4)), expected, atol=0, rtol=0, check_stride=True)


@pytest.mark.parametrize("routes", [{}, {"sdpa": "efficient"}, {"sdpa": "flash"}], ids=str)
def test_a_lane_repeats_the_router_on_odd_calls(routes):
    xcompat.configure(strict=True, routes=routes)
    for seed in range(120):
        call = drawn.draw(Random(seed)).call
        if call.repeats > 1 or max(math.prod(spec.shape) for spec in call.tensors.values()) > 1 << 22:
            continue
        *args, scale, gqa = materialised(call, "cuda")
        with torch.no_grad():
            found = [F.scaled_dot_product_attention(*args, scale=scale, enable_gqa=gqa) for _ in range(3)]
        torch.testing.assert_close(
            found, found[:1] * 3, atol=0, rtol=0, check_stride=True, msg=f"seed {seed}: {{}}".format
        )


def test_the_native_route_keeps_stocks_strides():
    calls = list(convolutions())
    expected = [call() for call in calls]
    xcompat.configure(strict=True, routes=dict.fromkeys(["conv2d", "conv_transpose2d"], "native"))
    for _ in range(3):
        found = [call() for call in calls]
        torch.testing.assert_close(found, expected, atol=0.1, rtol=0.01, check_stride=True)


def off_cudnn_and_on_it(model, routes):
    """A recurrent layer's results with `routes`, which must take it off cuDNN, and in stock torch."""
    input = randn(5, 2, 8).float()
    expected, stock_kernels = profiled(model, input)
    xcompat.configure(strict=True, routes=routes)
    found, kernels = profiled(model, input)
    assert "aten::_cudnn_rnn" in stock_kernels - kernels
    return found, expected


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_the_native_route_keeps_recurrent_layers_off_cudnn(layer, trains):
    found, expected = off_cudnn_and_on_it(layer(8, 8).cuda().requires_grad_(trains), {"rnn": "native"})
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)  # cuDNN may use TF32.


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_route_for_half_precision_holds_for_a_recurrent_layer_under_autocast(dtype):
    model = torch.nn.LSTM(8, 8).cuda()
    with torch.autocast("cuda", dtype):
        found, expected = off_cudnn_and_on_it(model, {"rnn fp16": "stepwise"})
    torch.testing.assert_close(found, expected, atol=4 * torch.finfo(dtype).eps, rtol=0, check_dtype=False)


@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_a_lane_refuses_a_key_on_another_device(backend):
    query = randn(2, 4, 128, 64)
    xcompat.configure(strict=True)
    with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
        for _ in range(3):
            F.scaled_dot_product_attention(query, query, query)
        with pytest.raises(RuntimeError, match="same device"):
            F.scaled_dot_product_attention(query, query.cpu(), query)
