"""The differential search, on the CPU."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support.faults import CONV, Fault, broken

from xcompat.calls import Call, TensorSpec
from xcompat.ops import DTYPES, OPS, QUIRKS, cases_for, family_of, tolerance
from xcompat.ops.cases import repeated, with_gradients
from xcompat.ops.convolution.cases import conv_call
from xcompat.ops.norms import batch_norm_call
from xcompat.probing.tasks import Case
from xcompat.probing.worker import case
from xcompat.probing.worker.prepared_call import PreparedCall
from xcompat.records import from_json, to_json
from xcompat.search.edges import with_output_gradient
from xcompat.search.running import FAMILIES, drawn


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_draws_the_same_calls_and_they_survive_json(family):
    calls = [drawn(family, 1, number).call for number in range(200)]
    assert calls == [drawn(family, 1, number).call for number in range(200)]
    assert calls != [drawn(family, 2, number).call for number in range(200)]
    assert calls == [from_json(Call, json.loads(json.dumps(to_json(call)))) for call in calls]


SMALL = conv_call("conv2d", "float32", (2, 4, 6, 6), 4, 3, groups=4)
NORM = with_output_gradient(with_gradients(batch_norm_call("float32", (3, 2, 4), True)), (3, 2, 4))


@pytest.mark.parametrize(
    "call",
    [
        repeated(SMALL, 3, input=0),
        replace(repeated(SMALL, 3, input=1, weight=0, bias=0), repeated_options=("groups",)),
        repeated(conv_call("conv1d_backward_weight", "float32", (2, 4, 6), 4, 3), 3, input=0, grad_output=0),
        repeated(NORM, 3, input=0, gradient=0),
    ],
)
def test_a_repeated_call_is_judged_by_the_small_one(call):
    assert case.run(Case(call, "policy")).status == "ok"


def test_a_repeated_call_can_be_judged_wrong():
    # Its bias is added once, so the result is not three times the small call's.
    call = repeated(conv_call("conv1d", "float32", (2, 4, 6), 4, 3), 3, input=1, weight=1)
    assert case.run(Case(call, "policy")).status == "wrong"
    unbiased = replace(call, tensors=call.tensors | {"bias": TensorSpec((4,), "float32", scale=0)})
    assert case.run(Case(unbiased, "policy")).status == "ok"


def test_zeros_never_pass_for_a_result(monkeypatch):
    """Each output and gradient in turn is replaced by zeros, in every case and every small witness."""
    calls = [call for op in OPS if op != "nms" for call in cases_for(op, DTYPES[-1]).values()]
    calls += [call for quirk in QUIRKS for call in quirk.witnesses() if call.repeats == 1]
    calls = [
        call for call in calls if 0 < max(math.prod(spec.shape) for spec in call.tensors.values()) < 1 << 19
    ]
    passed = []
    for call in calls:
        right = case._prepare(call).expected
        for index in (index for index, each in enumerate(right) if each is not None and each.any()):
            outputs = [*right[:index], torch.zeros_like(right[index]), *right[index + 1 :]]
            monkeypatch.setattr(PreparedCall, "run", lambda *_, outputs=outputs: outputs)
            if case.run(Case(call, "policy", runs=1)).status == "ok":
                passed.append((call.describe(), index))
    assert passed == []
    assert any(family_of(call.op).slack(call) > 1 for call in calls)


@pytest.mark.parametrize("number", [949, 2252], ids=["cancelling sums", "logits of -1000 from a head of 3"])
def test_rounding_that_every_fused_backend_has_is_no_hit(number):
    call = drawn("all", 23, number).call
    assert case.run(Case(call, "flash")).error < tolerance(call) * family_of(call.op).slack(call) / 2


def test_an_empty_mask_needs_no_gradient():
    call = drawn("attention", 0, 12).call
    assert call.tensors["attn_mask"].needs_grad and 0 in call.tensors["attn_mask"].shape
    assert case.run(Case(call, "policy")).status == "ok"


def takes_onednn(call):
    """torch leaves oneDNN out for a single small sample or a 1x1 kernel, and half precision needs a recent CPU."""
    if (call.op, call.dtype) != ("conv2d", "float32"):
        return False
    return 1 < call.tensors["input"].shape[0] < 4 and call.tensors["weight"].shape[-1] > 1


def test_the_search_finds_a_planted_fault_and_the_policy_mends_it(tmp_path):
    environment = broken(tmp_path, Fault(CONV, "wrong"))
    first = next(number for number in range(1000) if takes_onednn(drawn("convolution", 7, number).call))

    def search(*options):
        arguments = (
            f"-m xcompat search --family convolution --seed 7 --first {first} --calls 40 --json".split()
        )
        done = subprocess.run([sys.executable, *arguments, *options], env=environment, capture_output=True)
        return done.returncode, json.loads(done.stdout)

    code, tally = search("--stock")
    assert code == 1
    planted = [hit for hit in tally["hits"] if hit["backend"] == "onednn"]
    assert {hit["status"] for hit in planted} == {"wrong"}
    assert first in {hit["number"] for hit in planted}
    code, tally = search()
    assert (code, tally["hits"], tally["calls"]) == (0, [], 40)
