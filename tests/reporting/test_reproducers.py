import importlib.util
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support.faults import CONV, FLASH, Fault
from support.faults import broken as broken_stack
from support.scripts import outcomes

from xcompat.detection.model import Device
from xcompat.ops import DTYPES, OPS, cases_for, routes_of
from xcompat.probing import slowness
from xcompat.probing.results import Reading, Report, Result
from xcompat.probing.tasks import Timing
from xcompat.probing.worker.prepared_call import PreparedCall
from xcompat.records import from_json
from xcompat.reporting import scripts
from xcompat.reporting.reproducers import reproducers

CPU, GPU = Device("CPU", "cpu", "cpu"), Device("A card", "cuda", "cuda:0")
RUNNABLE = [op for op in OPS if op != "nms" or importlib.util.find_spec("torchvision")]
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="runs the scripts in forks")
injects = pytest.mark.skipif(
    not hasattr(torch.library, "get_kernel"), reason="this torch cannot wrap a kernel"
)


def own_routes(op, device=CPU):
    return [route.name for route in routes_of(op, device.runtime) if route.builtin]


def script(op, status, route=None, dtype="float32", device=CPU, **fields):
    result = Result(op, route or own_routes(op, device)[0], dtype, status, device.id, **fields)
    return scripts.script(result, scripts.call_for(result, device), torch.__version__)


def is_offered(call, route):
    trial = PreparedCall(call)
    return not trial.objections(route, trial.args, trial.operation.taken(trial.args))


@pytest.fixture
def restored_flags(monkeypatch):
    monkeypatch.setattr("faulthandler.enable", lambda: None)
    before = torch.backends.mkldnn.enabled
    yield
    torch.backends.mkldnn.enabled = before


@pytest.mark.parametrize("op", RUNNABLE)
def test_every_script_passes_on_a_healthy_cpu(op, capsys, restored_flags):
    ran = 0
    for dtype in ("float32", "bfloat16"):
        for name, call in cases_for(op, dtype).items():
            for route in own_routes(op):
                torch.backends.mkldnn.enabled = True
                if is_offered(call, route):
                    scope = {}
                    exec(script(op, "wrong", route, dtype, case=name).replace("range(10)", "range(1)"), scope)
                    ran += 1
                    made = {(x.shape, x.stride(), x.dtype) for x in scope["inputs"].values()}
                    probed = PreparedCall(call)._tensors
                    assert made == {
                        (x.shape, x.stride(), x.dtype) for key, x in probed.items() if "params" not in key
                    }
    assert capsys.readouterr().out == "ok\n" * ran != ""


@pytest.mark.parametrize("op", OPS)
def test_every_gpu_script_is_standalone(op):
    for dtype in DTYPES:
        for name in cases_for(op, dtype, GPU.id):
            for status in ("crash", "wrong", "hang", "slow"):
                text = script(op, status, dtype=dtype, device=GPU, case=name)
                compile(text, name, "exec")
                assert "xcompat" not in text
                assert "torch._" not in text
                assert len(text.splitlines()) < 55


KERNELS = {
    "conv": "aten::_convolution",
    "conv_transpose": "aten::_convolution",
    "sdpa": FLASH,
    "sdpa_backward": f"{FLASH}_backward",
    "matmul": "aten::mm",
    "linear": "aten::addmm",
    "batch_norm": "aten::native_batch_norm",
    "batch_norm_backward": "aten::native_batch_norm_backward",
    "group_norm": "aten::native_group_norm",
    "group_norm_backward": "aten::native_group_norm_backward",
    "interpolate": "aten::upsample_nearest2d",
    "interpolate_backward": "aten::upsample_nearest2d_backward",
    "grid_sample": "aten::grid_sampler_2d",
    "grid_sample_backward": "aten::grid_sampler_2d_backward",
    "rnn": "aten::mkldnn_rnn_layer",
    "rnn_backward": "aten::mkldnn_rnn_layer_backward",
    "fft": "aten::_fft_r2c",
    "stft": "aten::_fft_r2c",
    "topk": "aten::topk",
}


def kernel_of(op):
    """None for nms, and for a family whose own test breaks its kernel."""
    backward = {"stft_backward": "aten::_fft_c2c"}.get(
        op, "aten::convolution_backward" if "conv" in op else None
    )
    return KERNELS.get(OPS[op].kind, backward)


@forks
@injects
@pytest.mark.parametrize("backward", [False, True])
def test_every_op_fails_where_its_kernel_is_wrong(tmp_path, backward):
    """Only backward kernels are broken for the backward ops, so it is their gradients that are judged."""
    ops = [op for op in OPS if kernel_of(op) and ("backward" in op) == backward]
    faults = [
        Fault(name, "wrong", "complex64" if "c2c" in name else None) for name in set(map(kernel_of, ops))
    ]
    found = outcomes((script(op, "wrong") for op in ops), broken_stack(tmp_path, *faults))
    assert {
        op: said
        for op, (code, said) in zip(ops, found, strict=True)
        if code != 1 or "Tensor-likes are not" not in said
    } == {}


def test_the_script_for_nms_notices_wrong_boxes(monkeypatch, restored_flags):
    ops = pytest.importorskip("torchvision").ops
    right = ops.nms
    monkeypatch.setattr(ops, "nms", lambda boxes, *rest: right(boxes, *rest) + (boxes.dtype != torch.float64))
    with pytest.raises(AssertionError, match="not equal"):
        exec(script("nms", "wrong"), {})


def slow_reading(measure):
    times = {"onednn": Timing(**{measure: (0.03,)}), "native": Timing(**{measure: (0.001,)})}
    return slowness.ruinous(times, {measure: 0.01}, "conv2d")["onednn"][1]


def test_a_result_without_a_reading_gets_a_script_that_times_it_and_blames_no_sound_stack(
    restored_flags, capsys
):
    exec(script("conv1d", "slow", detail="each new shape takes 30 ms", seconds=1e-6), {})
    timed, verdict = capsys.readouterr().out.splitlines()
    assert timed.startswith("each new shape takes") and verdict == "ok"


def test_a_hungry_route_is_held_to_a_third_of_its_peak():
    assert "assert peak < 300," in script("conv2d", "slow", reading=Reading("peak", 900 << 20))


@forks
@injects
def test_each_kind_of_fault_strikes_only_on_its_backend(tmp_path):
    faults = [
        Fault(CONV, "abort", shape=(2, 32, 16, 16)),
        Fault(CONV, "raise", shape=(1, 32, 8, 8)),
        Fault(CONV, "hang", shape=(2, 32, 15, 15)),
        Fault(CONV, "flaky", shape=(2, 32, 12, 12)),
        Fault(CONV, "nan", shape=(2, 8, 12, 12)),
        Fault(CONV, "slow"),
        Fault(FLASH, "segfault"),
    ]
    expected = [
        ("conv2d", "crash", {}, -signal.SIGABRT, "descriptor type: 12"),
        ("conv2d", "error", {"case": "1x1, one sample"}, 1, "the kernel is broken"),
        (
            "conv2d",
            "hang",
            {"case": "strided, channels_last", "reading": Reading("silence", 1.5)},
            1,
            "Timeout",
        ),
        ("conv2d", "wrong", {"case": "grouped and dilated"}, 1, "not close"),
        ("conv2d", "wrong", {"case": "depthwise"}, 1, "nan"),
        ("conv1d", "slow", {"reading": slow_reading("steady")}, 1, "too slow"),
        ("conv1d", "slow", {"reading": slow_reading("new_shape")}, 1, "each new shape takes"),
        ("sdpa", "crash", {}, -signal.SIGSEGV, "Segmentation fault"),
    ]
    texts = [
        script(op, status, own_routes(op)[at], **fields)
        for op, status, fields, *_ in expected
        for at in (0, 1)
    ]
    found = outcomes(texts, broken_stack(tmp_path, *faults))
    for (*_, code, words), faulty, sound in zip(expected, found[::2], found[1::2], strict=True):
        assert (faulty[0], words in faulty[1]) == (code, True), faulty[1]
        assert sound[0] == 0, sound[1]


@injects
def test_a_real_probe_yields_a_script_that_fails_there_and_passes_elsewhere(tmp_path):
    def python(environment, *arguments):
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)

    stack = broken_stack(tmp_path, Fault("aten::topk", "wrong"))
    (found,) = json.loads(python(stack, "-m", "xcompat", "report", "--json").stdout)["reproducers"]
    assert found["dtypes"] == list(DTYPES)
    assert "AssertionError" in python(stack, "-c", found["script"]).stderr
    assert python(None, "-c", found["script"]).stdout == "ok\n"


def test_there_is_one_script_for_each_distinct_fault(broken):
    report = from_json(Report, broken)
    assert [each.result.op for each in reproducers(report)] == ["conv2d_backward_data", "conv_transpose2d"]
    more = [
        Result("sdpa", "flash", "float16", "error", "cuda:0", detail="no plan for 64 'Half'"),
        Result("sdpa", "flash", "bfloat16", "error", "cuda:0", detail="no plan for 128 'BFloat16'"),
        Result("sdpa", "flash", "float32", "error", "cuda:0", detail="misaligned address"),
        Result("sdpa_backward", "flash", "float16", "error", "cuda:0", inferred=True),
        Result("sdpa", "chunked", "float16", "wrong", "cuda:0"),
        Result("sdpa", "math", "float16", "inconclusive", "cuda:0"),
    ]
    found = reproducers(replace(report, results=tuple(more)))
    assert [each.dtypes for each in found] == [("float16", "bfloat16"), ("float32",)]
