"""The replacements for recurrent layers, norms, products and the rest, through torch's public modules."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.policies import installed, needs_wrapping, randn, rerouted, spied
from torch import nn

from xcompat.ops.operation import operation_for
from xcompat.ops.rnn import operation as rnn
from xcompat.ops.route import tensors_in
from xcompat.ops.sampling import operation as sampling


@st.composite
def recurrent_layers(draw):
    kind = draw(st.sampled_from(["lstm", "projected", "gru", "tanh", "relu"]))
    options = {name: draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    make, extra = {
        "lstm": (nn.LSTM, {}),
        "projected": (nn.LSTM, {"proj_size": 2}),
        "gru": (nn.GRU, {}),
    }.get(kind, (nn.RNN, {"nonlinearity": kind}))
    torch.manual_seed(0)
    return make(3, 4, draw(st.integers(1, 3)), **options, **extra).double()


def outputs_and_gradients(layer, input):
    outputs = [each for each in tensors_in(layer(input)) if each.is_floating_point()]
    return outputs, torch.autograd.grad(sum(each.sin().sum() for each in outputs), list(layer.parameters()))


@settings(max_examples=40)
@given(recurrent_layers(), st.booleans())
def test_stepwise_recurrence(layer, packed):
    input = randn(3, 3, 3, dtype=torch.float64)
    if packed:
        input = nn.utils.rnn.pack_padded_sequence(input, [1, 3, 2], enforce_sorted=False)
    expected = outputs_and_gradients(layer, input)
    with installed(rerouted("rnn_backward", "native", "stepwise")):
        torch.testing.assert_close(outputs_and_gradients(layer, input), expected)


@settings(max_examples=40)
@given(recurrent_layers())
def test_long_sequences_in_chunks(layer):
    input = randn(7, 7, 3, dtype=torch.float64)
    expected = outputs_and_gradients(layer, input)
    with pytest.MonkeyPatch.context() as patch, installed(guards=["rnn-length-limit"]):
        patch.setattr(rnn, "GRID_LIMIT", 5)
        torch.testing.assert_close(outputs_and_gradients(layer, input), expected)


@given(st.integers(1, 4), st.integers(1, 5), st.sampled_from(["nearest", "bilinear"]))
@settings(max_examples=30)
def test_large_images_are_resized_in_pieces(batch, channels, mode):
    input = randn(batch, channels, 4, 4)
    expected = F.interpolate(input, scale_factor=2, mode=mode)
    with pytest.MonkeyPatch.context() as patch, installed(guards=["interpolate-index-limit"]):
        patch.setattr(sampling, "INDEX_LIMIT", 300)
        torch.testing.assert_close(F.interpolate(input, scale_factor=2, mode=mode), expected)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "layer",
    [nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True, track_running_stats=True), nn.GroupNorm(2, 4)],
    ids=repr,
)
def test_decomposed_norms_and_their_statistics(layer, training):
    ours, theirs, input = (
        copy.deepcopy(layer).train(training),
        copy.deepcopy(layer).train(training),
        randn(3, 4, 5, 5) + 1,
    )
    expected = outputs_and_gradients(theirs, input)
    with installed(*(rerouted(f"{op}_norm_backward", "native", "decomposed") for op in ("batch", "group"))):
        torch.testing.assert_close(outputs_and_gradients(ours, input), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@needs_wrapping
def test_linear_without_addmm_and_topk_by_sorting():
    layer, input = nn.Linear(8, 6), randn(5, 8)
    expected = outputs_and_gradients(layer, input), tuple(input.topk(3, 0, largest=False))
    with (
        spied("aten::addmm") as products,
        spied("aten::topk") as selections,
        installed(rerouted("linear", "blas", "matmul"), rerouted("topk", "native", "decomposed")),
    ):
        torch.testing.assert_close(
            (outputs_and_gradients(layer, input), tuple(input.topk(3, 0, largest=False))), expected
        )
    assert products == selections == []


@needs_wrapping
def test_one_broken_dtype_runs_in_float32_and_leaves_the_others():
    left = randn(4, 4, dtype=torch.bfloat16)
    with spied("aten::mm") as seen, installed(rerouted("matmul", "blas", "float32", dtypes=["bfloat16"])):
        product, _ = left @ left, left.half() @ left.half()
    assert [each.dtype for each in seen] == [torch.float32, torch.float16]
    torch.testing.assert_close(product, (left.float() @ left.float()).bfloat16())


@pytest.mark.parametrize(
    ("function", "args"),
    [
        ("aten::_fft_r2c", (randn(2, 16), [1], 0, True)),
        ("aten::topk", (randn(2, 16), 3)),
        ("aten::stft", (randn(2, 64), 16, 4, None, torch.hann_window(16), False, None, True)),
    ],
)
def test_the_cpu_route_gives_torchs_result(function, args):
    operation = operation_for(function, "cpu")
    parsed = operation.parse(args, {})
    torch.testing.assert_close(operation.run("cpu", parsed, "native"), operation.enter(parsed))
