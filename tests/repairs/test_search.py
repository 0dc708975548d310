"""The rules of the search, on simulated stacks."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from support.machines import DATABASES, Fault, SimulatedStack, facts_of, faults_of

from xcompat import fixes
from xcompat.detection.model import Gpu
from xcompat.policy.decide import decide
from xcompat.probing.repairs import candidates

ROCM, ZLUDA = "miopen-igemm-wrong", "zluda-disable-addmm-lt"
FAST, LEGACY = {"MIOPEN_FIND_MODE": "FAST"}, {"TORCH_CUDNN_V8_API_DISABLED": "1"}
CONV_ERROR = Fault("error", ("conv2d",), ("miopen",))


def stack(name, *faults, **changes):
    return SimulatedStack(facts_of(name, **changes), faults or faults_of(name))


def with_cards(name, *cards):
    return {"hip": replace(facts_of(name).hip, gpus=cards)}


def kept(report):
    return [trial.id for trial in report.trials if trial.kept]


def routes(report, op, dtype="float16", **options):
    decisions = decide(report, **options).decisions
    return {each.device: each.routes[:1] for each in decisions if (each.op, each.dtype) == (op, dtype)}


def test_every_repair_is_described_in_its_order():
    page = (Path(__file__).parents[2] / "docs" / "repairs.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `([\w-]+)` \|", page, re.MULTILINE) == [each.id for each in candidates()]
    for candidate in candidates():
        assert {*(candidate.findings or [candidate.id])} <= fixes.entries().keys()


def test_a_healthy_machine_costs_no_trial():
    healthy = stack("rocm-hipblaslt-override-warning")
    assert (healthy.report().trials, healthy.retries, len(healthy.sweeps)) == ((), [], 1)


def test_each_repair_is_tried_once_and_a_failed_one_costs_no_sweep():
    broken = stack(ROCM, Fault("error", routes=("miopen", "blas")))
    report = broken.report()
    assert (report.repaired, kept(report), len(broken.sweeps)) == (None, [], 1)
    assert len(broken.retries) == len(report.trials) == 8


def test_no_library_switch_is_tried_on_a_device_that_cannot_start():
    assert stack("rocm-gfx1010-regression").report().trials == ()


def test_a_repair_that_breaks_something_else_is_not_kept():
    side_effect = Fault("wrong", ("conv3d",), ("miopen",), only_with=FAST)
    report = stack(ROCM, replace(CONV_ERROR, unless=FAST), side_effect).report()
    assert kept(report) == []
    assert "it broke conv3d on MIOpen" in [trial.reason for trial in report.trials]
    assert routes(report, "conv2d") == {"cuda:0": ("transposed_conv",)}


def test_a_repair_that_slows_something_else_is_not_kept():
    side_effect = Fault("slow", ("conv3d",), ("miopen",), only_with=FAST)
    assert kept(stack(ROCM, replace(CONV_ERROR, unless=FAST), side_effect).report()) == []


def test_repairs_add_up():
    report = stack(ROCM, *faults_of(ROCM), *faults_of(ZLUDA)).report()
    assert (kept(report), decide(report).decisions) == (["addmm-without-lt", "miopen-no-implicit-gemm"], ())
    assert report.setup.variables["MIOPEN_USER_DB_PATH"] == str(DATABASES / "miopen-no-implicit-gemm")


def test_a_damaged_database_is_not_mistaken_for_a_bad_solver():
    report = stack(ROCM, replace(CONV_ERROR, unless={"MIOPEN_USER_DB_PATH": "cache*"})).report()
    assert [(trial.id, trial.kept) for trial in report.trials] == [("miopen-own-database", True)]


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        (ZLUDA, "DISABLE_ADDMM_CUDA_LT"),
        (ROCM, "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM"),
        (ROCM, "MIOPEN_USER_DB_PATH"),
        ("zluda-igpu-gfx1036", "HIP_VISIBLE_DEVICES"),
        ("zluda-igpu-gfx1036", "CUDA_VISIBLE_DEVICES"),
        ("rocm-rocblas-gfx1031", "HSA_OVERRIDE_GFX_VERSION"),
    ],
)
def test_the_users_variable_wins(name, variable):
    machine = stack(name)
    report = machine.report(**{variable: "the user's"})
    assert kept(report) == []
    assert not any(variable in setup.variables for setup in machine.retries + machine.sweeps)
    assert decide(report).decisions


@pytest.mark.parametrize("os", ["windows", "wsl"])
def test_the_override_is_for_linux_only(os):
    assert stack("rocm-invalid-device-function-override", os=os).report().trials == ()


def test_the_override_is_kept_though_another_fault_lies_behind_it():
    name = "rocm-invalid-device-function-override"
    behind = Fault("error", ("matmul", "linear"), ("blas",), unless={"ROCBLAS_USE_HIPBLASLT": "0"})
    assert kept(stack(name, *faults_of(name), behind).report()) == ["gfx-override", "hipblaslt-off"]


def test_a_hidden_igpu_does_not_lend_its_faults_to_the_card_that_takes_its_number():
    cards = (
        Gpu("AMD Radeon Graphics", "gfx1036", 1 << 29),
        Gpu("AMD Radeon Graphics", "gfx90a", 24 << 30),
    )
    faults = (
        Fault("crash", ("matmul",), architecture="gfx1036"),
        Fault("wrong", ("topk",), ("native",), architecture="gfx90a"),
    )
    report = stack(ROCM, *faults, **with_cards(ROCM, *cards)).report()
    assert kept(report) == ["hide-igpu"]
    assert (routes(report, "topk"), routes(report, "matmul")) == ({"cuda:0": ("decomposed",)}, {})
    assert routes(report, "topk", too_late=["hide-igpu"]) == {"cuda:1": ("decomposed",)}


def test_a_broken_igpu_behind_the_real_card_is_left_alone():
    cards = with_cards(ROCM, *facts_of(ROCM).hip.gpus, Gpu("AMD Radeon Graphics", "gfx1036"))
    assert stack(ROCM, replace(CONV_ERROR, architecture="gfx1036"), **cards).report().trials == ()


def test_the_legacy_api_is_only_for_a_cudnn_with_no_convolution_left():
    one = Fault("crash", ("conv_transpose2d",), ("cudnn",), unless=LEGACY)
    report = stack(ZLUDA, one).report()
    assert (report.trials, routes(report, "conv_transpose2d")) == ((), {"cuda:0": ("forward_conv",)})

    no_bfloat16 = Fault("unsupported", ("conv*",), ("cudnn",), ("bfloat16",), only_with=LEGACY)
    report = stack(ZLUDA, no_bfloat16, replace(one, ops=("conv*",))).report()
    assert (kept(report), routes(report, "conv2d")) == (["legacy-cudnn-api"], {})
    assert routes(report, "conv2d", "bfloat16") == {"cuda:0": ("native",)}


def test_too_late_takes_the_next_remedy_and_names_the_better_one():
    report = stack(ZLUDA).report()
    late = decide(report, too_late=["addmm-without-lt"])
    assert (late.repairs, {each.routes[0] for each in late.decisions}) == ((), {"matmul"})
    assert "`set DISABLE_ADDMM_CUDA_LT=1`" in late.advice[0]


def test_a_repair_that_is_left_out_does_not_join_another():
    assert "hide-igpu" not in kept(stack("rocm-igpu-first").report(without=["hide-igpu"]))
