"""The pure policy, on synthetic reports."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reports import CPU, NVIDIA, RADEON, report, results

from xcompat import decide
from xcompat.ops import DTYPES, OPS
from xcompat.pipeline.assessment import Assessment
from xcompat.policy import decide as deciding
from xcompat.policy import wording
from xcompat.policy.model import Decision, Policy
from xcompat.policy.quirks import Quirk, deserves_a_look
from xcompat.policy.settings import from_arguments
from xcompat.probing.results import (
    BROKEN,
    STATUS_WORDS,
    Descriptor,
    Reading,
    Report,
    Result,
    Sweep,
    Trial,
    Witness,
)
from xcompat.probing.setups import Setup
from xcompat.records import from_json, to_json

SECOND = replace(NVIDIA, name="Another synthetic NVIDIA", id="cuda:1")
CUDNN_DEAD = {"[!s]* cudnn": "crash", "* *_conv": "unsupported", "* conv2d_slices": "unsupported"}


def decision(policy, op, dtype="float16", device="cuda:0"):
    return next(
        (each for each in policy.decisions if (each.op, each.dtype, each.device) == (op, dtype, device)), None
    )


def flags(policy):
    return {flag.name: flag.value for flag in policy.flags}


@pytest.mark.parametrize("device", [CPU, NVIDIA, RADEON])
def test_a_healthy_stack_is_left_alone(device):
    policy = decide(report(devices=(device,)))
    assert (policy.decisions, policy.flags, policy.repairs, policy.advice) == ((), (), (), ())
    assert str(policy).startswith(f"{device.runtime}: nothing needs rerouting")


@pytest.mark.parametrize("status", ["crash", "hang", "error", "wrong", "slow"])
def test_only_the_faulty_op_dtype_and_device_are_rerouted(status):
    policy = decide(report({"conv_transpose2d cudnn float16 cuda:1": status}, (NVIDIA, SECOND)))
    (only,) = policy.decisions
    assert (only.device, only.op, only.dtype, only.avoid) == (
        "cuda:1",
        "conv_transpose2d",
        "float16",
        ("cudnn",),
    )
    assert only.routes[:2] == ("forward_conv", "native") and not policy.flags
    assert f"in float16 on cuda:1: cuDNN {STATUS_WORDS[status]}. It now uses a forward convolution" in str(
        policy
    )


@pytest.mark.parametrize("statuses", [{"conv2d cudnn": "inconclusive"}, {"conv2d matmul": "wrong"}])
def test_neither_an_open_verdict_nor_a_fault_in_our_own_route_changes_torch(statuses):
    policy = decide(report(statuses))
    assert not policy.decisions and not policy.flags
    assert next(iter(statuses)).split()[1] not in policy.verified["cuda:0"]["conv2d float16"]


@pytest.mark.parametrize(("measure", "avoided"), [("compiling", [("cudnn",)] * len(DTYPES)), ("silence", [])])
def test_an_open_verdict_is_avoided_only_if_the_route_never_finished_compiling(measure, avoided):
    found = report({"conv2d cudnn": "inconclusive"})
    waited = tuple(
        replace(each, reading=Reading(measure, 3600.0)) if each.status == "inconclusive" else each
        for each in found.results
    )
    assert [each.avoid for each in decide(replace(found, results=waited)).decisions] == avoided


def test_a_slow_route_is_better_than_none():
    policy = decide(report({"conv2d": "crash", "conv2d cudnn": "slow"}))
    assert decision(policy, "conv2d").routes == ("cudnn",) and not policy.stranded


@pytest.mark.parametrize(("status", "stranded"), [("crash", True), ("inconclusive", False)])
def test_an_op_without_a_route_that_was_seen_to_work_is_no_success(status, stranded):
    found = report({"fft": status})
    outcome = Assessment(found, decide(found))
    assert not outcome.works and bool(outcome.policy.stranded) == stranded


def test_routes_that_fail_together_are_not_called_working():
    policy = decide(
        report({"conv2d cudnn": "crash"}, checks=(Result("conv2d", "policy", "float16", "wrong", "cuda:0"),))
    )
    assert policy.stranded == (decision(policy, "conv2d"),)


@pytest.mark.parametrize(
    ("found", "overrides", "expected"),
    [
        (report(CUDNN_DEAD | {"sdpa* cudnn": "ok"}), {}, {"cudnn.enabled": False}),
        (report(CUDNN_DEAD | {"rnn cudnn": "ok"}), {}, {}),
        (report(CUDNN_DEAD | {"rnn cudnn": "inconclusive"}), {}, {}),
        (report({"sdpa* flash": "wrong", "sdpa* flash float32": "unsupported"}), {}, {"sdpa.flash": False}),
        (report({"sdpa_backward flash": "wrong"}), {}, {}),
        (report({"sdpa* flash": "unsupported"}), {}, {}),
        (report({"sdpa* flash * cuda:0": "crash"}, (NVIDIA, SECOND)), {}, {}),
        (report({"sdpa* flash": "crash"}, unprobed=(SECOND,)), {}, {}),
        (report({"sdpa* flash": "crash"}, (CPU,)), {}, {"sdpa.flash": False}),
        (report({"sdpa* flash": "crash"}, (CPU,), unprobed=(replace(NVIDIA, id=None),)), {}, {}),
        (report(CUDNN_DEAD), {"routes": {"conv2d": "cudnn"}}, {}),
        (report(CUDNN_DEAD), {"routes": {"topk": "stock"}}, {"cudnn.enabled": False}),
        (report(CUDNN_DEAD), {"flags": {"cudnn.enabled": None}}, {}),
        (report(), {"flags": {"cudnn.benchmark": True}}, {"cudnn.benchmark": True}),
    ],
)
def test_a_flag_is_set_only_where_it_is_exactly_the_remedy(found, overrides, expected):
    assert flags(decide(found, from_arguments(**overrides))) == expected


def test_a_card_without_fast_attention_gets_chunks():
    policy = decide(report({"sdpa* flash": "unsupported", "sdpa* efficient": "unsupported"}, (RADEON,)))
    assert decision(policy, "sdpa").routes == ("chunked", "math")
    assert "Large calls run in chunks" in str(policy)


def test_the_users_routes_win_and_later_ones_win_over_earlier():
    routes = {"conv*": "native", "conv2d fp16": "stock", "conv3d cuda:1": "library", "group_norm": "native"}
    policy = decide(report({"conv2d cudnn": "crash"}, (NVIDIA, SECOND)), from_arguments(routes=routes))
    assert decision(policy, "conv2d").routes == ("stock",)
    assert decision(policy, "conv2d", "float32").routes[0] == decision(policy, "conv3d").routes[0] == "native"
    assert decision(policy, "conv3d", device="cuda:1").routes[0] == "cudnn"
    assert {each.source for each in policy.decisions} == {"user"} and "chunks" not in "".join(
        wording.changes(policy)
    )


@pytest.mark.parametrize(
    ("status", "expected"), [("ok", "stepwise"), ("wrong", "cudnn"), ("unsupported", "cudnn")]
)
def test_a_setting_that_only_torch_can_follow_is_rebuilt_unless_that_is_broken(status, expected):
    policy = decide(report({"rnn stepwise": status}), from_arguments(routes={"rnn": "native"}))
    assert decision(policy, "rnn").routes[:2] == ("native", expected)


@pytest.mark.parametrize(
    ("routes", "words"),
    [
        ({"conv2d": "cudnn"}, "choose cuDNN for convolution, which crashes here"),
        ({"conv2d": "stock"}, "leave convolution to torch, so it may use cuDNN, which crashes here"),
        ({"conv2d": "miopen"}, "'miopen', which this machine does not have"),
        ({"conv2d": "onednn"}, "it is for the CPU. That line does nothing here."),
        ({"conv2d cuda:3": "native"}, "cuda:3, which is not among those tested"),
    ],
)
def test_a_setting_that_cannot_work_is_pointed_out(routes, words):
    (advice,) = decide(report({"conv2d cudnn": "crash"}), from_arguments(routes=routes)).advice
    assert words in advice


@pytest.mark.parametrize(("subject", "lines"), [("sdpa fp32", 1), ("sdpa fp16", 0), ("sdpa", 0)])
def test_a_route_set_for_a_dtype_that_it_does_not_take_is_pointed_out(subject, lines):
    found = report({"sdpa* flash float32": "unsupported"})
    advice = decide(found, from_arguments(routes={subject: "flash"})).advice
    assert ["took none of the probe's calls" in each for each in advice] == [True] * lines


@pytest.mark.parametrize(
    ("device", "off", "routes", "lines"),
    [
        (CPU, "flash math", {}, 1),
        (CPU, "flash math", {"sdpa": "chunked"}, 1),
        (CPU, "flash", {}, 0),
        (NVIDIA, "flash math", {}, 0),
        (NVIDIA, "cudnn flash efficient math", {}, 1),
    ],
)
def test_flags_that_leave_an_op_no_kernel_are_pointed_out(device, off, routes, lines):
    flags = {f"sdpa.{name}": False for name in off.split()} | {"cudnn.enabled": False}
    advice = decide(report(devices=(device,)), from_arguments(flags=flags, routes=routes)).advice
    assert ["Remove the line for sdpa.math" in each for each in advice] == [True] * lines


def test_stored_decisions_apply_only_to_probed_devices():
    stored = [
        Decision(name, "conv2d", "float16", (), ("native",), "faster", "tuned", "x")
        for name in ("cuda:0", "cpu")
    ]
    policy = decide(report(), stored=stored)
    assert policy.decisions == (stored[0],) and "Tuned conv2d in float16: faster." in str(policy)


REPAIRED = report(
    {"linear blas": "error"},
    trials=(Trial("addmm-without-lt", Setup({"DISABLE_ADDMM_CUDA_LT": "1"}), True, "it mends linear"),),
    repaired=Sweep((NVIDIA,), results()),
)


def test_a_repair_comes_before_a_route():
    policy = decide(REPAIRED)
    assert [each.id for each in policy.repairs] == ["addmm-without-lt"] and not policy.decisions
    assert "DISABLE_ADDMM_CUDA_LT=1" in str(policy)


def test_a_late_or_refused_repair_gives_way_to_a_route():
    late = decide(REPAIRED, too_late={"addmm-without-lt"})
    refused = decide(REPAIRED, from_arguments(repairs={"addmm-*": False}))
    for policy in (late, refused):
        assert not policy.repairs and decision(policy, "linear").routes == ("matmul",)
    assert "export DISABLE_ADDMM_CUDA_LT=1" in late.advice[0] and not refused.advice


QUIRK = Quirk(
    "attention-empty", "it fails", ("cuda",), ("flash",), "synthetic", list, "2.5", "2.11", "2.14", "sm_9"
)


@pytest.mark.parametrize(
    ("torch", "device", "witness", "choice", "active"),
    [
        ("2.4.1", NVIDIA, None, None, False),
        ("2.5.0a0+git1", NVIDIA, None, None, True),
        ("2.13.0", NVIDIA, None, None, True),
        ("2.14.0", NVIDIA, None, None, False),
        ("2.11.0", RADEON, None, None, False),
        ("2.11.0", replace(NVIDIA, architecture="sm_86"), None, None, False),
        ("2.13.0", NVIDIA, "ok", None, False),
        ("2.13.0", NVIDIA, "inconclusive", None, True),
        ("2.14.0", NVIDIA, "wrong", None, True),
        ("2.11.0", NVIDIA, "crash", False, False),
        ("2.14.0", NVIDIA, "ok", True, True),
    ],
)
def test_a_guard_follows_the_version_then_the_witness_then_the_user(
    monkeypatch, torch, device, witness, choice, active
):
    monkeypatch.setattr(deciding, "QUIRKS", (QUIRK,))
    found = report(
        None, (device,), torch, witnesses=(Witness(QUIRK.id, "cuda:0", witness),) if witness else ()
    )
    policy = decide(found, from_arguments(guards=None if choice is None else {QUIRK.id: choice}))
    assert [guard.id for guard in policy.guards] == [QUIRK.id] * active


def test_only_a_safe_witness_is_called_and_only_on_a_newer_torch():
    assert [deserves_a_look(QUIRK, version, NVIDIA) for version in ("2.11.0", "2.12.0", "2.14.0")] == [
        False,
        True,
        False,
    ]
    assert not deserves_a_look(QUIRK._replace(unsafe=True), "2.12.0", NVIDIA)


@pytest.mark.parametrize("runtime", ["rocm", "zluda"])
def test_an_amd_card_is_spared_the_witnesses_that_are_known_only_from_nvidias(runtime):
    radeon = replace(NVIDIA, runtime=runtime)
    assert not deserves_a_look(QUIRK._replace(runtimes=("cuda", runtime)), "2.12.0", radeon)
    assert deserves_a_look(QUIRK._replace(runtimes=(runtime,)), "2.12.0", radeon)


def test_the_census_explains_a_fault_and_is_silent_without_one():
    census = [Descriptor("cudnn-backend", "convolution backward-data", "crash", 12, ("conv_transpose",))]
    assert wording.census_lines(census, results()) == []
    assert wording.census_lines(census, results({"conv_transpose2d cudnn": "crash"})) == [
        "cuDNN's descriptor 12, convolution backward-data, aborts; transposed convolution needs it."
    ]


def test_stored_words_cannot_steer_a_terminal():
    policy = Policy(decisions=(Decision("cpu", "fft", "float32", ("native",), (), "\x1b[2J\x07bad"),))
    assert "bad" in str(policy) and all(line.isprintable() for line in str(policy).split("\n"))


_ROUTES = ["onednn", "miopen", *dict.fromkeys(route.name for op in OPS.values() for route in op.routes)]
_PATTERNS = st.tuples(*(st.sampled_from(["*", *words]) for words in (OPS, _ROUTES, DTYPES))).map(" ".join)


@settings(max_examples=40)
@given(
    st.dictionaries(_PATTERNS, st.sampled_from(list(STATUS_WORDS)), max_size=8),
    st.sampled_from([CPU, NVIDIA, RADEON]),
)
def test_no_policy_leads_to_a_broken_route_and_all_survive_json(statuses, device):
    found = report(statuses, (device,))
    policy = decide(found)
    status = {result.subject: result.status for result in found.results}
    for each in policy.decisions:
        assert each.reason.lower() in str(policy).lower()
        assert {status[each.device, each.op, each.dtype, route] for route in each.routes} <= {"ok", "slow"}
        assert {status[each.device, each.op, each.dtype, route] for route in each.avoid} <= BROKEN | {"slow"}
    for kind, value in ((Report, found), (Policy, policy)):
        assert from_json(kind, json.loads(json.dumps(to_json(value)))) == value


@pytest.mark.parametrize(
    ("statuses", "flag"),
    [
        ({"sdpa* flash": "error", "sdpa* math": "wrong"}, "sdpa.flash"),
        ({"* cudnn": "error", "conv2d native": "wrong"}, "cudnn.enabled"),
    ],
)
def test_no_flag_sends_a_call_from_an_error_to_wrong_values(statuses, flag):
    only_the_error = dict([next(iter(statuses.items()))])
    assert flag in {each.name for each in decide(report(only_the_error)).flags}
    assert flag not in {each.name for each in decide(report(statuses)).flags}
