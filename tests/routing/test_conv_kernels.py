"""Every rewrite of a convolution equals torch's own, for any geometry."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.policies import randn
from torch._subclasses import FakeTensorMode

from xcompat.ops.convolution import kernels
from xcompat.ops.convolution.as_matmul import conv_as_matmul
from xcompat.ops.convolution.backward import Gradients
from xcompat.ops.convolution.kernels import Conv
from xcompat.ops.convolution.phases import transposed_as_forward
from xcompat.ops.convolution.tiles import in_tiles
from xcompat.ops.operation import operation_for
from xcompat.probing.worker.prepared_call import right_answer


def stock(conv):
    return torch.convolution(*conv[:9])


@st.composite
def convolutions(draw, transposed=None, dims=None, plain=False):
    dims = dims or draw(st.integers(1, 3))
    transposed = draw(st.booleans()) if transposed is None else transposed

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(dims)]

    groups = 1 if plain else draw(st.sampled_from([1, 1, 2, 3]))
    stride, dilation = each(1, 1 if plain else draw(st.sampled_from([1, 4]))), each(1, 3)
    extra = [draw(st.integers(0, max(pair) - 1)) * transposed for pair in zip(stride, dilation, strict=True)]
    inputs, outputs = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    filters = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    input = randn(draw(st.integers(1, 3)), inputs * groups, *each(1, 12 - 2 * dims), dtype=torch.float64)
    if draw(st.booleans()):
        input = input.movedim(1, -1).contiguous().movedim(-1, 1)
    weight = randn(*filters, *each(1, 4), dtype=torch.float64)
    bias = randn(outputs * groups, dtype=torch.float64) if draw(st.booleans()) else None
    conv = Conv(input, weight, bias, stride, each(0, 4), dilation, transposed, extra, groups)
    assume(min(conv.output_shape) > 0)
    return conv


def right(conv):
    """torch's own kernels mishandle some channels_last inputs with a size of 1."""
    return stock(conv._replace(input=conv.input.clone(memory_format=torch.contiguous_format)))


@settings(max_examples=300)
@given(convolutions(transposed=True))
def test_transposed_as_forward(conv):
    torch.testing.assert_close(transposed_as_forward(conv, right), right(conv))


@given(convolutions(transposed=False, plain=True))
def test_forward_as_transposed(conv):
    assume(kernels.fits_transposed(conv))
    torch.testing.assert_close(kernels.forward_as_transposed(conv, right), right(conv))


@given(convolutions(transposed=False, dims=3))
def test_conv3d_as_conv2d(conv):
    torch.testing.assert_close(kernels.conv3d_as_conv2d(conv, right), right(conv))


@settings(max_examples=200)
@given(convolutions())
@pytest.mark.parametrize("kernel", [conv_as_matmul, kernels.native_on_cpu])
def test_kernels_without_the_library(kernel, conv):
    torch.testing.assert_close(kernel(conv), right(conv))


@settings(max_examples=200)
@given(convolutions(), st.integers(2, 40))
def test_tiles(conv, pieces):
    torch.testing.assert_close(in_tiles(conv, right, pieces), right(conv))


def test_tiles_are_as_small_as_asked():
    conv = Conv(randn(1, 2, 64, 64), randn(2, 2, 3, 3), None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    rows = []
    in_tiles(conv, lambda piece: rows.append(piece.output_shape[2]) or stock(piece), 8)
    assert rows == [8] * 8


@settings(max_examples=150)
@given(convolutions(), st.sampled_from([200, 1 << 30]), st.sampled_from(["native", "matmul"]))
def test_gradients(conv, budget, route):
    operation = operation_for("aten::convolution_backward", "cpu")
    gradient = randn(*conv.output_shape, dtype=torch.float64)
    args = Gradients(gradient, conv.input, conv.weight, conv.output_shape[1:2], *conv[3:9], [True] * 3)
    expected = right_answer(operation, args)
    data, weight = operation.parts(args)
    parts = [
        operation.run(route, data, "onednn", budget),
        operation.run("matmul", weight, "onednn", budget),
    ]
    torch.testing.assert_close(list(operation.join(parts)), expected)


@given(convolutions())
def test_the_probes_reference_is_a_convolution(conv):
    torch.testing.assert_close(right_answer(operation_for("aten::_convolution", "cpu"), conv), right(conv))


@pytest.mark.parametrize(
    ("image", "weight", "gap", "order"),
    [
        ((2, 1280, 32, 32), (1280, 1280, 3, 3), 1, ["native", "transposed_conv", "matmul"]),
        ((2, 960, 128, 128), (320, 960, 1, 1), 1, ["native", "transposed_conv", "matmul"]),
        ((2, 320, 128, 128), (320, 320, 3, 3), 1, ["transposed_conv", "native", "matmul"]),
        ((1, 128, 1024, 1024), (128, 128, 3, 3), 1, ["transposed_conv", "matmul", "native"]),
        ((1, 128, 32, 32), (128, 128, 3, 3), 3, ["transposed_conv", "matmul", "native"]),
    ],
)
def test_a_gpu_ranks_routes_by_the_calls_size(image, weight, gap, order):
    with FakeTensorMode():
        operands = [
            torch.empty(shape, dtype=torch.float16, device="cuda") for shape in (image, weight, weight[:1])
        ]
    conv = Conv(*operands, [1, 1], [1, 1], [gap, gap], False, [0, 0], 1)
    ranked = operation_for("aten::_convolution", "cpu").ranked(["transposed_conv", "native", "matmul"], conv)
    assert list(dict.fromkeys(ranked)) == order
