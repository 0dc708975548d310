"""configure() in this process, with real torch and planted, synthetic reports."""

import os
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.policies import profiled
from support.reports import CPU, plant, report, results

import xcompat
from xcompat import XcompatWarning, configure
from xcompat.calls import Watch
from xcompat.pipeline import assessment, probe_run
from xcompat.policy.model import Decision
from xcompat.probing.results import Sweep, Trial
from xcompat.probing.setups import Setup
from xcompat.process import child
from xcompat.store import cache
from xcompat.store import routes as stored
from xcompat.store.reports import stack_key

BROKEN_ONEDNN = report({"* onednn": "crash", "* *_conv": "unsupported"}, (CPU,))


@pytest.fixture(autouse=True)
def _planted(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    plant(BROKEN_ONEDNN)
    monkeypatch.setattr(child.Child, "__init__", lambda *_: pytest.fail("a child was started"))


@pytest.fixture
def failing_probe(monkeypatch):
    def fail(*_):
        raise xcompat.XcompatError("no luck")

    monkeypatch.setattr(probe_run.ProbeRun, "run", fail)


def restart(**arguments):
    """What the next process would get."""
    made = configure(strict=True, **arguments)
    made.undo()
    return made


def test_applies_says_why_and_undoes(capsys):
    made = configure(strict=True)
    assert not torch.backends.mkldnn.enabled
    assert "oneDNN crashes" in capsys.readouterr().err and "oneDNN crashes" in str(made)
    assert made.decisions == made.policy.decisions and made.summary() in repr(made)
    made.undo()
    made.undo()
    assert torch.backends.mkldnn.enabled
    assert configure(quiet=True) is not made and capsys.readouterr().err == ""


def test_is_idempotent_even_across_threads(capsys):
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: configure(), range(4)))) == 1
    assert capsys.readouterr().err.count("Flag onednn.enabled") == 1


def test_new_arguments_replace_the_policy_and_a_bare_call_keeps_it():
    first, second = configure(), configure(routes={"conv2d": "stock"})
    assert torch.backends.mkldnn.enabled
    assert configure() is configure(routes={"conv2d": "stock"}) is second is not first


def test_a_later_start_recalls_the_same_plan_without_deciding(monkeypatch):
    first = restart()
    monkeypatch.setattr(assessment, "resolve", None)
    second = restart()
    assert (second.policy, second.report, str(second)) == (first.policy, BROKEN_ONEDNN, str(first))


_FASTER = Decision("cpu", "conv2d", "float32", (), ("matmul",), "faster", "tuned", "x")


@pytest.mark.parametrize(
    "change",
    [
        lambda: plant(report(devices=(CPU,))),
        lambda: Path("xcompat.ini").write_text("[routes]\nsdpa = math"),
        lambda: stored.set_tuned(stack_key(), [_FASTER]),
    ],
    ids=["report", "settings", "tuned"],
)
def test_a_plan_lapses_with_what_it_was_made_from(change):
    before = restart().policy
    change()
    assert restart().policy != before


def test_tuned_choices_can_be_left_out():
    stored.set_tuned(stack_key(), [_FASTER])
    assert _FASTER in restart().decisions and _FASTER not in restart(tuned=False).decisions


@pytest.mark.parametrize(
    "damage", [lambda text: text[:99], lambda text: "7", lambda text: text.replace("native", "x")]
)
def test_a_damaged_plan_is_made_again(damage):
    before = restart().policy
    (file,) = cache.files("plans")
    file.write_text(damage(file.read_text()))
    assert restart().policy == before


def test_a_repair_is_made_before_torch_and_gives_way_to_a_route_after(monkeypatch):
    trial = Trial("gfx-override", Setup({"HSA_OVERRIDE_GFX_VERSION": "10.3.0"}), True, "it mends linear")
    plant(
        report(
            {"linear blas": "error"}, (CPU,), trials=(trial,), repaired=Sweep((CPU,), results(None, (CPU,)))
        )
    )
    environment = dict(os.environ)
    with monkeypatch.context() as early:
        early.delitem(sys.modules, "torch")
        for _ in ("decided", "recalled"):
            made = configure(strict=True)
            assert os.environ["HSA_OVERRIDE_GFX_VERSION"] == "10.3.0" and not made.decisions
            made.undo()
            assert dict(os.environ) == environment
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    late = restart()
    assert not late.repairs and late.decisions and "too late" in late.advice[0]


def test_with_one_repair_forbidden_the_others_come_from_a_probe_without_it(monkeypatch):
    def repaired_by(*names):
        trials = tuple(Trial(name, Setup(), True, "it mends linear") for name in names)
        return report(
            {"linear blas": "error"}, (CPU,), trials=trials, repaired=Sweep((CPU,), results(None, (CPU,)))
        )

    plant(repaired_by("gfx-override", "hipblaslt-off"))
    searches = []
    monkeypatch.setattr(
        probe_run.ProbeRun,
        "run",
        lambda _, earlier, without: searches.append(without) or repaired_by("hipblaslt-off"),
    )
    for _ in range(2):
        assert [repair.id for repair in restart(repairs={"gfx-override": False}).repairs] == ["hipblaslt-off"]
    assert searches == [{"gfx-override"}] and len(restart().repairs) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"device": "gpu"},
        {"device": -1},
        {"routes": {"conv": "x"}},
        {"routes": "native"},
        {"timeout": 0},
        {"settings": 3},
    ],
)
def test_a_wrong_argument_raises_and_leaves_the_policy_in_force(arguments):
    made = configure()
    with pytest.raises(ValueError, match=r"\w"):
        configure(**arguments)
    assert configure() is made and not torch.backends.mkldnn.enabled


@pytest.mark.parametrize("device", ["cpu", " CPU", torch.device("cpu"), torch.device("cpu", 0)])
def test_takes_a_device_in_any_spelling(device):
    assert restart(device=device).policy == restart().policy


def test_an_app_on_another_kind_of_device_goes_on():
    with pytest.warns(XcompatWarning, match="no routes for mps"):
        assert not configure(torch.device("mps")).decisions


def test_a_failure_warns_unless_strict(failing_probe):
    shutil.rmtree(cache.cache_dirs()[0])
    with pytest.warns(XcompatWarning, match="no luck"):
        made = configure()
    assert "could not start" in str(made) and made.report is None and not made.decisions
    made.undo()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        configure()
    with pytest.raises(xcompat.XcompatError, match="no luck"):
        configure(strict=True)


def test_a_failed_refresh_leaves_the_app_protected(failing_probe):
    made = configure()
    with pytest.warns(XcompatWarning):
        assert configure(refresh=True) is made
    assert not torch.backends.mkldnn.enabled


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("XCOMPAT_TIMEOUT", value) for value in ("soon", "-1", "nan", "inf")),
        *(("XCOMPAT_SETTINGS", value) for value in ("missing.ini", "bad.ini")),
    ],
)
def test_a_users_mistake_warns_at_every_start_and_the_app_is_protected(monkeypatch, name, value):
    Path("bad.ini").write_text("[routes]\nconv2d = fast")
    monkeypatch.setenv(name, value)
    for _ in range(2):
        with pytest.warns(XcompatWarning, match=value):
            made = configure()
        assert not torch.backends.mkldnn.enabled
        made.undo()
    with pytest.raises(ValueError, match=value):
        configure(strict=True)


@pytest.mark.parametrize("value", ["1", "true", "1 "])
def test_disabled_it_does_nothing(monkeypatch, capsys, value):
    shutil.rmtree(cache.cache_dirs()[0])
    monkeypatch.setenv("XCOMPAT_DISABLE", value)
    made = configure(strict=True)
    assert "XCOMPAT_DISABLE" in str(made) and not made.decisions and torch.backends.mkldnn.enabled
    assert xcompat.probe().results == () and not xcompat.decide(xcompat.probe()).decisions
    assert not cache.cache_dirs()[0].exists() and capsys.readouterr() == ("", "")


@pytest.mark.parametrize("stream", [None, object()])
def test_needs_no_stderr(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream)
    assert restart().decisions


def test_a_launchers_start_is_quiet_unless_it_probes_whatever_is_stored(monkeypatch, capsys):
    def finish(run, *_):
        progress[0].step("Testing")
        return BROKEN_ONEDNN

    assert not restart(quiet="unless probing").probed and capsys.readouterr().err == ""
    plant(report({"* onednn": "crash"}, (CPU,), finished=False))  # As Ctrl-C leaves it.
    progress = []
    monkeypatch.setattr(probe_run.ProbeRun, "__init__", lambda *arguments: progress.append(arguments[4]))
    monkeypatch.setattr(probe_run.ProbeRun, "run", finish)
    assert restart(quiet="unless probing").probed
    said = capsys.readouterr().err
    assert "Testing this machine's kernels" in said and "oneDNN crashes" in said


def test_a_launchers_watch_keeps_the_apps_overrides():
    configure(flags={"sdpa.flash": False}, strict=True)
    configure(watch=Watch(mock.Mock()), strict=True)
    assert not torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize(
    ("op", "layer", "library"),
    [
        ("rnn", lambda: torch.nn.LSTM(40, 4), "aten::mkldnn_rnn_layer"),
        ("conv1d", lambda: torch.nn.Conv1d(8, 8, 5), "aten::mkldnn_convolution"),
    ],
    ids=["rnn", "conv1d"],
)
@pytest.mark.parametrize("trains", [False, True])
def test_setting_the_native_route_keeps_calls_off_the_library(op, layer, library, trains):
    model, input = layer().requires_grad_(trains), torch.randn(4, 8, 40)
    expected, stock_kernels = profiled(model, input)
    plant(report(devices=(CPU,)))
    configure(strict=True, routes={op: "native"})
    found, kernels = profiled(model, input)
    assert library in stock_kernels - kernels
    torch.testing.assert_close(found, expected)
