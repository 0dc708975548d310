"""What a call does must not depend on the calls before it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support.faults import CONV, FLASH
from support.policies import installed, needs_wrapping, randn, rerouted, spied
from torch import nn

from xcompat.ops import private
from xcompat.ops.convolution import routes as convolution
from xcompat.ops.convolution.operation import Convolution
from xcompat.ops.norms import operation as norms

pytestmark = needs_wrapping
both_ways = pytest.mark.parametrize("fast", [False, True], ids=["dispatcher", "lanes"])
IMAGE, WEIGHT = randn(2, 4, 32, 32), randn(16, 4, 3, 3)


@both_ways
def test_a_call_under_autocast_does_not_vouch_for_a_float32_mask(fast):
    query, masks = randn(1, 2, 4, 8, dtype=torch.bfloat16), []
    remove = private.override(FLASH, "cpu", lambda q, *_, attn_mask, **__: masks.append(attn_mask) or (q, q))
    with installed(fast=fast, guards=["attention-mask-dtype"]):
        for autocast in (True, True, False):
            with torch.autocast("cpu", enabled=autocast):
                F.scaled_dot_product_attention(query, query, query, randn(4, 4))
    remove()
    assert [mask.dtype for mask in masks] == [torch.bfloat16] * 3


@both_ways
def test_a_call_without_gradients_does_not_vouch_for_one_with_them(fast):
    query = randn(1, 2, 64, 8, grad=True)
    with spied(FLASH) as seen, installed(fast=fast, guards=["attention-padded-keys"]):
        for mode in (torch.no_grad, torch.enable_grad):
            with mode():
                F.scaled_dot_product_attention(query, query, query)
    assert len(seen) == 1


@both_ways
@pytest.mark.parametrize("stride", [int, lambda step: (step, step), lambda step: [step, step]])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_strided_convolution_does_not_vouch_for_a_larger_result(monkeypatch, fast, stride, by_name):
    monkeypatch.setattr(convolution, "INDEX_LIMIT", 10000)
    with spied(CONV) as seen, installed(fast=fast, guards=["conv-sample-limit"]):
        for step in (2, 1):
            seen.clear()
            F.conv2d(IMAGE, WEIGHT, stride=stride(step)) if by_name else F.conv2d(
                IMAGE, WEIGHT, None, stride(step)
            )
    assert IMAGE.shape not in [each.shape for each in seen]


@both_ways
def test_one_dtype_does_not_vouch_for_another(fast):
    tuned = rerouted("conv2d", "onednn", "matmul", dtypes=["float32"], source="tuned")
    with spied(CONV) as seen, installed(tuned, fast=fast):
        F.conv2d(IMAGE.bfloat16(), WEIGHT.bfloat16())
        F.conv2d(IMAGE, WEIGHT)
    assert torch.float32 not in [each.dtype for each in seen]


def test_one_layout_does_not_vouch_for_another_in_backward(monkeypatch):
    """A stand-in for a GPU's choice: depthwise calls go to the library only in channels_last."""
    monkeypatch.setattr(
        Convolution, "taken", lambda _, conv: "native" if conv.input.is_contiguous() else "onednn"
    )
    with (
        spied("aten::convolution_backward") as seen,
        installed(rerouted("conv2d_backward_data", "onednn", "matmul")),
    ):
        for layout in (torch.contiguous_format, torch.channels_last):
            image = IMAGE.clone(memory_format=layout).requires_grad_()
            F.conv2d(image, randn(4, 1, 3, 3), groups=4).sum().backward()
    assert len(seen) == 1


def test_one_thread_does_not_vouch_for_two():
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        with spied(CONV) as seen, installed(rerouted("conv2d", "onednn", "native")):
            for threads in (1, 2):
                torch.set_num_threads(threads)
                F.conv2d(IMAGE, randn(16, 4, 1, 1))
    assert seen == []


def test_a_valid_call_does_not_vouch_for_an_invalid_one(monkeypatch):
    monkeypatch.setattr(norms.BatchNorm, "taken", lambda *_: "onednn")  # A CPU has no library batch norm.
    decisions = (
        rerouted("batch_norm", "onednn", "native"),
        rerouted("conv_transpose2d", "onednn", "forward_conv"),
    )
    with installed(*decisions), torch.no_grad():
        nn.BatchNorm2d(4).eval()(IMAGE)
        with pytest.raises(RuntimeError, match="should contain 4 elements"):
            nn.BatchNorm2d(3).eval()(IMAGE)
        F.conv_transpose2d(IMAGE, randn(4, 4, 4, 4), randn(4), 2)
        with pytest.raises(RuntimeError, match="expected bias"):
            F.conv_transpose2d(IMAGE, randn(4, 4, 4, 4), randn(1), 2)


@both_ways
def test_a_held_flag_comes_back_at_a_shape_seen_before(monkeypatch, fast):
    with installed(fast=fast, keep_library_on=True):
        F.conv2d(IMAGE, WEIGHT)
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        with spied(CONV) as seen:
            F.conv2d(IMAGE, WEIGHT)
    assert len(seen) == 1
