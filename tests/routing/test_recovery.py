"""Refusals and lack of memory at run time, from real CPU kernels that are made to raise cuDNN's errors."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support.faults import CONV, FLASH
from support.policies import installed, needs_wrapping, randn, spied

from xcompat import XcompatWarning, failures
from xcompat.routing import recovery

NO_ENGINE = "GET was unable to find an engine to execute this computation"
WEIGHT = randn(4, 4, 3, 3)


@pytest.mark.parametrize(
    "message",
    [
        NO_ENGINE,
        "cuDNN Frontend error: [cudnn_frontend] Error: No valid execution plans built.",
        "no valid convolution algorithms available in CuDNN",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.",
        "miopenStatusUnknownError",
        "HIP error: invalid device function",
        "CUDA error: no kernel image is available for execution on the device",
        "CUDA error: named symbol not found",
    ],
)
def test_a_refused_call_takes_the_next_route_warns_once_and_is_remembered(message):
    images = [randn(2, 4, 8, width) for width in (9, 9, 10, 11)]
    expected = [F.conv2d(image, WEIGHT) for image in images]
    with (
        spied(CONV, lambda image, *_: image.shape[-1] < 11 and RuntimeError(message)) as seen,
        installed(),
        pytest.warns(XcompatWarning, match="oneDNN refused conv2d") as caught,
    ):
        torch.testing.assert_close([F.conv2d(image, WEIGHT) for image in images], expected)
    assert [each.shape[-1] for each in seen] == [9, 10, 11]
    assert len(caught) == 1


def test_a_call_that_worked_before_is_recovered_too():
    image, errors = randn(2, 4, 8, 8), [None, None, *[RuntimeError(NO_ENGINE)] * 2]
    with spied(CONV, lambda *_: errors.pop(0)), installed(), pytest.warns(XcompatWarning):
        outputs = [F.conv2d(image, WEIGHT) for _ in range(4)]
    torch.testing.assert_close(outputs[-1], outputs[0])


def test_warnings_as_errors_do_not_undo_a_recovery():
    with spied(CONV, lambda *_: RuntimeError(NO_ENGINE)), installed(), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert F.conv2d(randn(2, 4, 8, 8), WEIGHT).shape == (2, 4, 6, 6)


@pytest.mark.parametrize(
    "message", ["CUDA error: an illegal memory access was encountered", "the app's own mistake"]
)
def test_a_dead_context_or_an_unknown_error_is_not_retried(message):
    with (
        spied(CONV, lambda *_: RuntimeError(message)) as seen,
        installed(),
        pytest.raises(RuntimeError, match=message),
    ):
        F.conv2d(randn(2, 4, 8, 8), WEIGHT)
    assert len(seen) == 1


@pytest.mark.filterwarnings("error")
def test_a_convolution_that_does_not_fit_runs_in_tiles_and_is_not_remembered(monkeypatch):
    monkeypatch.setattr(recovery, "_SHRINKING_BUDGETS", (1 << 16, 1 << 13))
    image, limit = randn(2, 4, 64, 64), [2000]
    expected = F.conv2d(image, WEIGHT, padding=1)

    def too_large(piece, *_):
        return piece.numel() > limit[0] and torch.cuda.OutOfMemoryError("CUDA out of memory.")

    with spied(CONV, too_large) as seen, installed():
        torch.testing.assert_close(F.conv2d(image, WEIGHT, padding=1), expected)
        assert seen[-1].numel() <= 2000
        limit[0] = image.numel()
        F.conv2d(image, WEIGHT, padding=1)
        assert seen[-1].shape == image.shape


@needs_wrapping
def test_when_nothing_fits_the_app_gets_out_of_memory():
    def full(*_):
        return RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    with (
        spied(CONV, lambda *_: RuntimeError(NO_ENGINE)),
        spied("aten::_slow_conv2d_forward", full),
        spied("aten::bmm", full),
        installed(),
        pytest.raises(torch.cuda.OutOfMemoryError, match="out of memory"),
    ):
        F.conv2d(randn(2, 4, 8, 8), WEIGHT, stride=2)


@needs_wrapping
@pytest.mark.parametrize("function", [FLASH, f"{FLASH}_backward"])
def test_refused_attention_in_either_pass(function):
    operands = [randn(1, 2, length, 8, grad=True) for length in (5, 7)]

    def run():
        output = F.scaled_dot_product_attention(*operands, operands[1], randn(5, 7) > -1)
        return output, torch.autograd.grad(output.sin().sum(), operands)

    expected = run()
    with spied(function, lambda *_: RuntimeError("No execution plans support the graph.")), installed():
        with pytest.warns(XcompatWarning, match="flash attention refused sdpa_backward"):
            found = run()
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", "memory"),
        ("HIP out of memory. Tried to allocate 2.00 GiB", "memory"),
        ("CUDA error: misaligned address", "dead"),
        ("\"slow_conv2d_cpu\" not implemented for 'Half'", "dtype"),
        ("mat1 and mat2 shapes cannot be multiplied (1x1280 and 768x3072)", "other"),
    ],
)
def test_failures_are_told_apart(message, kind):
    assert failures.classify(message) == kind
