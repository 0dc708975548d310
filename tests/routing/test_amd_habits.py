"""What torch's ROCm build and ZLUDA do, as their source says, imitated on real CPU kernels."""

import contextlib
import os
import warnings
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.faults import CONV, FLASH
from support.policies import cpu_policy, installed, needs_wrapping, randn, rerouted, routed_by, spied

from xcompat import XcompatWarning
from xcompat.ops import cases_for, private
from xcompat.ops.attention.kernels import Attention
from xcompat.ops.attention.routes import ROUTES
from xcompat.ops.memory import card_is_full
from xcompat.ops.rnn import operation as rnn
from xcompat.probing.setups import Setup
from xcompat.probing.tasks import Case, Describe, TorchWorker
from xcompat.probing.worker import case, describe
from xcompat.routing.flags import Flags

INVALID = "HIP error: invalid argument"


@pytest.fixture
def on_hip(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.2")


@pytest.fixture
def pending(on_hip):
    """Flash attention fails to launch without a word. The next checked launch raises its error."""
    errors, flash = [], private.current_kernel(FLASH, "cpu")

    def unwritten(*args, **kwargs):
        output, *rest = flash(*args, **kwargs)
        errors.append(RuntimeError(INVALID))
        return output * 0, *rest

    with contextlib.ExitStack() as steps:
        steps.callback(private.override(FLASH, "cpu", unwritten))
        steps.enter_context(spied("aten::fill_.Scalar", lambda *_: errors and errors.pop()))
        yield errors


@needs_wrapping
@pytest.mark.parametrize("fast", [False, True])
def test_a_launch_that_failed_silently_is_run_on_another_route(pending, fast):
    query = randn(1, 2, 8, 16)
    expected = (query @ query.mT / 4).softmax(-1) @ query
    with installed(fast=fast), pytest.warns(XcompatWarning, match=f"flash.* refused .*{INVALID}"):
        outputs = [F.scaled_dot_product_attention(query, query, query) for _ in range(3)]
    torch.testing.assert_close(outputs, [expected] * 3)
    assert not pending


@needs_wrapping
def test_an_earlier_ops_error_is_not_retried_away(pending):
    image, weight = randn(2, 4, 8, 8), randn(4, 4, 3, 3)
    with spied(CONV) as seen, installed(), pytest.raises(RuntimeError, match=INVALID):
        pending.append(RuntimeError(INVALID))
        F.conv2d(image, weight)
    assert not seen


@needs_wrapping
def test_the_probe_blames_the_route_that_failed_to_launch_and_not_the_next(pending):
    call = next(iter(cases_for("sdpa", "float32", "cpu", "").values()))
    replies = [case.run(Case(call, route)) for route in ("flash", "math")]
    assert [(reply.status, reply.detail) for reply in replies] == [("error", INVALID), ("ok", "")]


@pytest.mark.parametrize(
    ("head", "value_head", "objects"), [(256, 256, False), (512, 512, True), (64, 32, True)]
)
def test_efficient_attention_is_not_forced_beyond_aotritons_heads(monkeypatch, head, value_head, objects):
    query = randn(1, 1, 4, head)
    call = Attention(query, query, randn(1, 1, 4, value_head), None, 0.0, False, None, False)
    elsewhere = list(ROUTES["efficient"].objections(None, call))
    monkeypatch.setattr(torch.version, "hip", "7.2")
    assert len(list(ROUTES["efficient"].objections(None, call))) == len(elsewhere) + objects


@needs_wrapping
def test_an_rnn_that_torch_took_off_the_library_is_not_credited_to_it(on_hip, monkeypatch):
    monkeypatch.setattr(rnn, "_given_up", set())
    call = cases_for("rnn", "float32", "cpu", "")["LSTM"]
    assert case.run(Case(call, "onednn")).status == "ok"
    with spied(
        "aten::mkldnn_rnn_layer", lambda *_: warnings.warn("MIOpen RNN failed on device 0", stacklevel=1)
    ):
        assert case.run(Case(call, "onednn")).status == "unsupported"
    assert [case.run(Case(call, route)).status for route in ("onednn", "native")] == ["unsupported", "ok"]


@pytest.fixture
def packings(monkeypatch):
    """RNN modules take the CPU for a card. Lists what reaches cuDNN, which refuses as ZLUDA's does."""
    seen = []

    def pack(weights, *_):
        seen.append(weights[0].dtype)
        raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
    monkeypatch.setattr("torch.backends.cudnn.rnn.get_cudnn_mode", lambda _: 2)
    monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: True)
    monkeypatch.setattr(torch, "_cudnn_rnn_flatten_weight", pack)
    return seen


def test_an_rnn_module_loads_where_cudnn_has_no_rnns(packings):
    with installed(rerouted("rnn", "onednn", "stepwise", dtypes=["float32"])):
        layer = torch.nn.LSTM(4, 4)
        assert packings == []
        layer.half()
        assert packings == [torch.float16]
    with pytest.raises(RuntimeError, match="NOT_SUPPORTED"):
        torch.nn.GRU(4, 4)


def test_an_rnn_module_waits_for_an_open_verdict_before_cudnn_may_abort(packings):
    verdict = cpu_policy(rerouted("rnn", "onednn", "stepwise"))
    with routed_by(cpu_policy(open={"cpu": ("rnn float32",)}), examine=lambda need: verdict):
        torch.nn.LSTM(4, 4)
    assert packings == []


@pytest.mark.parametrize(("runtime", "library"), [("cuda", "cudnn"), ("rocm", "miopen"), ("zluda", "cudnn")])
def test_only_nvidias_users_are_told_to_switch_the_library_back_on(runtime, library, capsys):
    policy = replace(cpu_policy(), runtime=runtime, verified={"cuda:0": {"conv2d float32": (library,)}})
    with torch.backends.cudnn.flags(enabled=False):
        Flags(policy).hold()
    assert ("keep_library_on" in capsys.readouterr().err) == (runtime == "cuda")


@pytest.mark.parametrize(
    ("free", "total", "is_full"), [(400, 512, False), (40, 512, True), (400, 8192, True)]
)
def test_a_small_carve_out_is_not_always_full(monkeypatch, free, total, is_full):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free << 20, total << 20))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0, raising=False)
    assert card_is_full(torch.device("cuda")) is is_full


def test_cards_are_counted_by_the_runtime_and_not_by_amdsmi(monkeypatch):
    started = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: started.append(True))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1 if started else 2)
    monkeypatch.setattr(describe, "_gpu", ["the only card"].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    assert describe.run(Describe(with_gpus=True)).view.devices == ("the only card",)


def test_a_rocm_worker_does_not_fork(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, torch; torch.version.hip = '7.2'\n"
        "getattr(os, 'register_at_fork', dict)(after_in_child=os.abort)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with TorchWorker(Setup(), 30) as worker:
        assert worker.run(Describe(with_gpus=False)).view.build.hip == "7.2"
