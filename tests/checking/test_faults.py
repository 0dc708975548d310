"""Real CPU kernels that are made faulty, in an app that knows nothing of xcompat."""

import itertools
import json
import random
import signal
import subprocess
import sys

import pytest
import torch
from support import image_app
from support.faults import Fault, broken
from support.launching import XCOMPAT, run

import xcompat
from xcompat.calls import Exempt
from xcompat.checking import mending
from xcompat.checking.attempt import Attempt
from xcompat.checking.outcome import CheckResult
from xcompat.learning.replay import Lesson
from xcompat.ops import private
from xcompat.ops.operation import operation_for
from xcompat.pipeline.configure import in_force

TRACED = image_app.trace()
SILU = "aten::silu"


def right(count):
    return "right\n" * count


def drawn(modes):
    """Ops of the trace, each with one of the ways to fail."""
    order = random.Random(0).sample(TRACED, len(TRACED))
    return [(function, modes[index % len(modes)]) for index, function in enumerate(order)]


def test_the_trace_is_rich():
    assert len(TRACED) > 20 and any("backward" in each for each in TRACED)


@pytest.mark.parametrize(
    ("function", "mode"),
    [
        pytest.param(*each, marks=[pytest.mark.rig if index < 5 else pytest.mark.exhaustive] * (index >= 1))
        for index, each in enumerate(drawn(["wrong", "nan", "tail", "raise", "missing"]))
    ],
)
def test_one_checked_run_mends_any_op_for_good(machine, function, mode):
    machine.breaks(Fault(function, mode, larger_than=1000))
    checked = machine.app("check --json", "train", 24)
    findings = json.loads(checked.stdout)["findings"]
    assert findings and all(each["mended"] for each in findings), checked.stderr
    assert findings[0]["module"].startswith("Painter") or "sum" in function
    assert "right\n" in checked.stderr
    assert machine.app("run", "train", 16, 24, 40).stdout == right(3)


def test_a_finding_names_the_call_and_reaches_the_report(machine, tmp_path):
    machine.breaks(Fault(SILU, "wrong"))
    assert machine.unprotected(24).stdout == "wrong\n"
    checked = machine.app("check", 24)
    assert checked.stdout == right(1)
    named = "The operation silu of the module Painter.encoder.2 (float32 on cpu; input 2x32x24x24) gave a wrong result"
    assert f"{named}, off by 25% of its largest value" in checked.stderr
    assert "Found 1 problem, and mended 1." in checked.stderr

    report = machine.xcompat("report").stdout
    assert "Painter.encoder.2" in report
    script = next(each for each in report.split("```python\n")[1:] if "silu" in each).split("```")[0]
    assert run(sys.executable, "-c", script, env=machine.environment).returncode != 0
    machine.breaks()
    assert run(sys.executable, "-c", script, env=machine.environment).returncode == 0


@pytest.mark.parametrize("mode", ["missing", pytest.param("refuse", marks=pytest.mark.rig)])
def test_an_error_that_a_tested_route_gets_past_is_still_named_and_learned(machine, mode):
    machine.breaks(Fault("aten::native_layer_norm", mode))
    findings = json.loads(machine.app("check --json", 24).stdout)["findings"]
    assert [(each["op"], each["mended"]) for each in findings] == [("layer_norm", True)]
    assert machine.app("run", 24, 32).stdout == right(2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "call"),
    [
        (Fault("aten::bmm", "nan"), "F.scaled_dot_product_attention(x, x, x, x[..., :1].requires_grad_())"),
        (Fault("aten::native_batch_norm", "wrong"), "F.batch_norm(x, None, None, training=True)"),
        (Fault("aten::add.Tensor", "wrong"), "x + x"),
        (
            Fault("aten::silu_backward", "wrong"),
            "torch.autograd.grad(F.silu(x.requires_grad_()).sum(), x)[0]",
        ),
        (Fault("aten::upsample_nearest2d", "wrong"), "F.interpolate(x, 8)"),
    ],
    ids=[
        "in attention",
        "no valid smallest variant",
        "the worker's first op",
        "composite with a kernel",
        "all ties",
    ],
)
def test_an_awkward_call_is_mended(machine, fault, call):
    script = (
        f"import torch, torch.nn.functional as F; f = lambda x: {call}; x = torch.randn(2, 4, 16, 16)\n"
        "print('right' if (f(x) - f(x.double())).abs().max() < 1e-3 else 'wrong')"
    )
    machine.breaks(fault)
    for command in ("check", "run"):
        assert machine.xcompat(command, "--", sys.executable, "-c", script).stdout == right(1)


@pytest.mark.rig
def test_an_op_for_which_the_probe_found_no_route_gets_one(tmp_path):
    environment = broken(tmp_path, Fault("aten::bmm", "missing")) | {"XCOMPAT_CACHE_DIR": str(tmp_path)}
    script = "import torch; x = torch.ones(2, 32, 32); print(int((x @ x).mean()))"
    checked, later = (
        run(*XCOMPAT, command, "--", sys.executable, "-c", script, env=environment)
        for command in ("check", "run")
    )
    assert checked.stdout == later.stdout == "32\n"
    stranded = [line for line in later.stderr.splitlines() if "No route works" in line]
    assert not any("(matmul)" in line and "float32" in line for line in stranded)


@pytest.mark.parametrize(
    ("function", "call", "spoil", "lasts"),
    [
        ("silu", "F.silu(x)", "result * torch.nan", True),
        ("silu", "F.silu(x)", "torch._assert_async(x[0, 0] * 0, 'CUBLAS_STATUS_EXECUTION_FAILED')", False),
        (
            "_log_softmax",
            "F.cross_entropy(x, x.argmax(1))",
            "result.where(x == x.amax(1, True), torch.nan)",
            False,
        ),
        ("addmm", "F.linear(x, x, x[0])", "result * torch.nan", False),
        (
            "native_layer_norm",
            "F.layer_norm(x, [8])",
            "torch._assert_async(x[0, 0] * 0, 'no kernel image')",
            True,
        ),
    ],
)
def test_a_fault_that_begins_after_many_right_calls_is_named(
    configured, monkeypatch, function, call, spoil, lasts
):
    monkeypatch.setattr("xcompat.checking.checker._EARLY_CALLS", 0)
    monkeypatch.setattr("xcompat.checking.mending.learn_in_app", lambda *_: Lesson(None, ""))
    names = {"F": torch.nn.functional, "torch": torch, "x": torch.randn(8, 8)}
    original, calls = private.current_kernel(f"aten::{function}", "cpu"), itertools.count()

    def late(*args, **kwargs):
        result = original(*args, **kwargs)
        is_faulty = args[0].dtype == torch.float32 and next(calls) in range(20, 999 if lasts else 21)
        return eval(spoil, names, {"result": result}) if is_faulty else result

    configured.undo()
    undo = private.override(f"aten::{function}", "cpu", late)
    try:
        with xcompat.check() as result, torch.inference_mode():
            for _ in range(21):
                assert not result.findings
                eval(call, names)
    finally:
        in_force().undo()
        undo()
    assert [each.kind in ("wrong", "error") for each in result.findings] == [True]
    assert (result.calls >= 21, result.compared <= 12) == (True, True)


def test_a_fault_is_mended_on_the_apps_own_tensors_when_the_worker_has_no_memory(machine, tmp_path):
    app = tmp_path / "app.py"
    app.write_text(
        "import runpy\n"
        "from xcompat.probing.tasks import CaseReply, TorchWorker, Variants, Vary\n"
        "TorchWorker.run = lambda _, task: (Variants if isinstance(task, Vary) else CaseReply)('inconclusive')\n"
        f"runpy.run_path({image_app.__file__!r}, run_name='__main__')"
    )
    machine.breaks(Fault(SILU, "wrong"))
    checked = machine.xcompat("check", "--", sys.executable, app, 24)
    assert checked.stdout == right(1) and "could not look" not in checked.stderr
    assert machine.app("run", 24, 32).stdout == right(2)


@pytest.mark.rig
def test_a_fault_of_large_calls_spares_the_small_ones_and_splits_the_others(machine):
    machine.breaks(Fault("aten::avg_pool2d", "tail", larger_than=200_000))
    assert machine.app("check", 16, 96).stdout == right(2)
    (decision,) = (rule["decision"] for rule in machine.rules())
    assert "split" in decision["routes"] and 50_000 < decision["exempt"]["elements"] <= 200_000
    assert machine.app("run", 16, 58, 72, 104).stdout == right(4)


@pytest.mark.rig
def test_an_abort_above_a_size_costs_two_crashes_at_any_number_of_sizes(machine):
    machine.breaks(Fault(SILU, "abort", larger_than=100_000))
    codes = [machine.app("run", 16, side).returncode for side in (64, 64)]
    assert codes == [-signal.SIGABRT] * 2  # The first asks for the check, which names the call.
    assert machine.app("run", 16, 40, 42, 48, 64, 80).stdout == right(6)


@pytest.mark.rig
def test_a_fault_of_one_long_side_is_learned_though_the_narrowest_call_gives_zeros(machine):
    script = (
        "import sys, torch, torch.nn.functional as F; x = torch.randn(*map(int, sys.argv[1:]))\n"
        "found, exact = (F.layer_norm(each, x.shape[-1:]) for each in (x, x.double()))\n"
        "print('right' if (found - exact).abs().max() < 1e-3 else 'wrong')"
    )
    machine.breaks(Fault("aten::native_layer_norm", "wrong", more_rows_than=200))
    for command, shape in [("check", (300, 64)), ("run", (1000, 8))]:
        assert machine.xcompat(command, "--", sys.executable, "-c", script, *shape).stdout == right(1)


@pytest.mark.rig
def test_the_summary_of_a_run_gives_an_ops_latest_lesson(machine):
    machine.breaks(Fault(SILU, "wrong", larger_than=100_000), Fault(SILU, "wrong", shape=(2, 32, 16, 16)))
    lessons = [line for line in machine.app("check", 64, 16).stderr.splitlines() if "now use" in line]
    assert "Calls on more than" in lessons[0] and "All such calls" in lessons[-1]


@pytest.mark.rig
def test_a_second_fault_leaves_no_call_spared(machine):
    machine.breaks(Fault(SILU, "wrong", larger_than=100_000))
    machine.app("check", 64)
    machine.breaks(Fault(SILU, "wrong", larger_than=100_000), Fault(SILU, "wrong", shape=(2, 32, 16, 16)))
    assert machine.app("check", 16).stdout == right(1)
    assert [rule["decision"]["exempt"] for rule in machine.rules()] == [None]
    assert machine.app("run", 16, 64).stdout == right(2)


@pytest.mark.rig
def test_a_hang_is_named_while_it_lasts_and_learned_afterwards(machine):
    machine.breaks(Fault("aten::gelu", "hang", "float32", larger_than=10_000))
    command = [*XCOMPAT, "check", "--", sys.executable, image_app.__file__, "24"]
    environment = machine.environment | {"XCOMPAT_TIMEOUT": "5"}
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as app:
        named = next(line for line in app.stderr if "has been running" in line)
        app.terminate()
        rest = app.stderr.read()
    assert "gelu in float32" in named and "Painter.middle" in named
    assert "the app hung during" in rest and rest.endswith("Start the app again.\n")
    assert machine.app("run", 24, 32).stdout == right(2)


@pytest.mark.rig
def test_after_a_dead_context_the_next_run_is_right(machine):
    machine.breaks(Fault(SILU, "dead", "float32"))
    assert "the next run is checked" in machine.app("run", 24).stderr
    assert "Start the app again." in machine.app("run", 24).stderr
    assert machine.app("run", 24, 32).stdout == right(2)


@pytest.mark.rig
def test_a_context_that_cannot_even_free_its_memory_is_learned_from(machine):
    script = (
        "import torch; from unittest.mock import Mock\n"
        "torch.cuda.empty_cache = Mock(side_effect=RuntimeError('an illegal memory access'))\n"
        "torch.nn.functional.silu(torch.randn(64))"
    )
    machine.breaks(Fault(SILU, "dead", "float32"))
    machine.xcompat("check", "--", sys.executable, "-c", script)
    assert [rule["decision"]["op"] for rule in machine.rules()] == [SILU]


@pytest.mark.rig
def test_next_has_one_run_checked(machine):
    machine.breaks(Fault("aten::tanh", "nan"))
    assert machine.xcompat("check", "--next").returncode == 0
    first, second = (machine.app("run", 24) for _ in range(2))
    assert (first.stdout, second.stdout) == (right(1), right(1))
    assert ("Checked" in first.stderr, "Checked" in second.stderr) == (True, False)


@pytest.mark.parametrize("arguments", [[], ["--next", "--", "python"]])
def test_a_wrong_request_is_refused(machine, arguments):
    done = machine.xcompat("check", *arguments)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_trying_a_route_leaves_the_ops_exemption_as_it_was(monkeypatch):
    operation, verdicts = operation_for(SILU, "cpu"), []
    operation.exempt = in_use = Exempt(64, 64)
    args = operation.parse((torch.randn(8, 8),), {})

    def learn_nothing(call, seen):
        verdicts.extend(seen.verify("split", exempt) for exempt in (Exempt(16, 16), None))
        return Lesson(None, "")

    monkeypatch.setattr(mending, "learn_in_app", learn_nothing)
    mender = mending.Mender(CheckResult(), lambda: None)
    mender.after_detour(Attempt(operation, args, keep=True), operation.describe(args), None)
    assert (verdicts, operation.exempt) == ([True, False], in_use)
