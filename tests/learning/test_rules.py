"""How far a learned rule reaches. The worker's verdicts are synthetic; its variants of a call are real."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.launching import xcompat

from xcompat.calls import Call, Exempt, TensorSpec
from xcompat.learning import replay
from xcompat.ops import all_routes, cases_for, plain_routes
from xcompat.policy.model import Decision
from xcompat.policy.wording import learned_remedy
from xcompat.probing.results import CheckFinding
from xcompat.probing.tasks import CaseReply, Vary
from xcompat.probing.worker import variants
from xcompat.store import cache
from xcompat.store import routes as stored

STACK, SMALL = "stack", Exempt(4096, 4096)


def call_of(name, shape, dtype="float32", **options):
    return Call(f"aten::{name}", f"aten::{name}", dtype, {"self": TensorSpec(shape, dtype)}, options)


SILU = call_of("silu", (64, 256))


def learn(call, fails, routes=("native", "float64")):
    def run(task):
        if isinstance(task, Vary):
            return variants.run(task)
        return CaseReply("wrong" if task.route == "native" and fails(task.call) else "ok")

    study = replay._Study(SimpleNamespace(run=run), call, list(routes), ["native"], replay.Sighting())
    stored.add_learned(replay._rule_from(study, call, "it is wrong", STACK))
    return {each.dtype: each.exempt for each in stored.decisions_for(STACK)}


def is_large(call):
    return math.prod(call.lead_shape) > 4096


def rule_of(id, call=SILU, **fields):
    decision = Decision("cpu", call.op, call.dtype, ("native",), ("float64",), id, "learned", **fields)
    return stored.LearnedRule(id, STACK, call, decision)


def test_a_second_fault_spares_no_call_and_keeps_what_the_first_showed_of_other_dtypes():
    assert learn(SILU, is_large) == dict.fromkeys(["float32", "float16", "bfloat16"], SMALL)
    second = learn(call_of("silu", (32, 32)), lambda call: call.dtype == "float32" and call.lead_shape[0] > 8)
    assert second == {"float32": None, "float16": SMALL, "bfloat16": SMALL}


@pytest.mark.parametrize(
    ("other", "kept"),
    [
        (rule_of("whole"), {"whole"}),
        (rule_of("one-call", only=SILU.signature()), {"sparing", "one-call"}),
        (rule_of("half", replace(SILU, dtype="float16")), {"sparing", "half"}),
    ],
)
def test_only_a_rule_for_all_of_the_same_calls_outranks_an_exemption(other, kept):
    stored.add_learned(rule_of("sparing", exempt=SMALL))
    stored.add_learned(other)
    assert {each.reason for each in stored.decisions_for(STACK)} == kept


def test_a_route_that_only_the_forward_op_has_is_not_stored_for_its_gradient():
    call = cases_for("layer_norm", "float32")["tokens of 128"]
    learn(call, lambda each: each.dtype == "float32", ["native", "group_norm", "float64"])
    assert {each.op: each.routes for each in stored.decisions_for(STACK)} == {
        "layer_norm": ("group_norm", "float64"),
        "layer_norm_backward": ("float64",),
    }
    assert "group_norm" in set(all_routes("layer_norm", "cuda")) - set(plain_routes("layer_norm", "cuda"))


def test_a_result_that_outgrows_its_operands_earns_no_size_limit():
    """A small image that is enlarged far enough meets a fault of large results too."""

    def padded(side, margin):
        return call_of("constant_pad_nd", (1, 1, side, side), pad=[margin] * 4, value=0)

    def enlarged(side, new):
        return call_of("upsample_nearest2d", (1, 1, side, side), output_size=[new, new])

    def has_large_result(call):
        operand = torch.empty(call.lead_shape, device="meta")
        return getattr(torch.ops.aten, call.op[6:])(operand, **call.options).numel() > 4096

    for call in (padded(64, 8), enlarged(96, 192)):
        learn(call, has_large_result)
    assert {(each.op[6:], each.exempt) for each in stored.decisions_for(STACK)} == {
        ("constant_pad_nd", None),
        ("upsample_nearest2d", None),
    }


@pytest.mark.parametrize(
    ("fields", "calls"),
    [
        ({}, "All such calls"),
        ({"only": SILU.signature()}, "Calls of exactly these sizes"),
        ({"exempt": Exempt(4096, 4096, {"-1": 64})}, "Calls on more than 4,096 values or with a long side"),
        ({"exempt": Exempt(contiguous=True, without_bias=True)}, "Calls that are not contiguous with a bias"),
    ],
)
def test_a_rule_says_which_calls_it_reaches(fields, calls):
    assert learned_remedy(rule_of("id", **fields).decision).startswith(calls)


def test_the_list_gives_the_size_limit_of_each_dtype():
    learn(SILU, lambda call: is_large(call) or call.dtype == "bfloat16")
    assert [line.strip() for line in xcompat("learned").stdout.splitlines()[1:4]] == [
        "It is wrong at self 64x256.",
        "In float32 and float16: Calls on more than 4,096 values now use the same op in float64.",
        "In bfloat16: All such calls now use the same op in float64.",
    ]


@pytest.mark.parametrize(
    ("folder", "damage"),
    [
        ("learned", lambda text: text[:99]),
        ("learned", lambda text: text.replace('["float64"]', "[]")),
        ("learned", lambda text: text.replace('"sides":{}', '"sides":{"last":8}')),
        ("learned", lambda text: text.replace("aten::silu", "silu", 1)),
        ("learned", lambda text: text.replace('["float64"]', '["Float64"]')),
        ("learned", lambda text: text.replace('"cpu"', '"CPU"')),
        ("findings", lambda text: text.replace("aten::silu", "silu")),
        ("tuned", lambda text: json.dumps(json.loads(text) | {"decisions": 7})),
    ],
)
def test_a_damaged_file_is_named_once_and_left_alone(folder, damage, capsys):
    rule = rule_of("id", exempt=SMALL)
    stored.add_learned(rule)
    stored.add_finding(STACK, CheckFinding("wrong", SILU.op, "", SILU, "found"))
    stored.set_tuned(STACK, [Decision("cpu", "conv2d", "float32", (), ("matmul",), "faster", "tuned")])
    (file,) = cache.files(folder)
    file.write_text(damaged := damage(file.read_text()))
    for _ in range(2):
        counts = {name: len(getattr(stored, name)(STACK)) for name in ("learned", "findings", "tuned")}
        assert counts == {"learned": 1, "findings": 1, "tuned": 1, folder: 0}
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"not using {file}" in warning and file.read_text() == damaged


@pytest.mark.parametrize(("flag", "kept"), [("--forget-findings", ["id"]), ("--forget-all", [])])
def test_findings_can_be_forgotten_with_or_without_the_routes(flag, kept):
    stored.add_learned(rule_of("id"))
    stored.add_finding(STACK, CheckFinding("overflow", SILU.op, "", SILU, "found"))
    assert json.loads(xcompat("learned", flag, "--json").stdout)["forgotten_findings"] == 1
    assert [each.id for each in stored.learned(STACK)] == kept and not stored.findings(STACK)
