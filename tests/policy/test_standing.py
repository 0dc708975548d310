"""Who is called protected, and which routes work, on synthetic reports."""

from dataclasses import replace

import pytest
import torch
from support.reports import CPU, NVIDIA, RADEON, report, results

from xcompat.policy.decide import decide
from xcompat.policy.model import Decision, Policy
from xcompat.policy.settings import from_arguments
from xcompat.policy.standing import standing, works

PARTLY = "You are only partly protected."


@pytest.mark.parametrize(
    ("statuses", "routes", "headline", "detail"),
    [
        ({}, {}, "You are protected.", "no fault"),
        ({"conv2d cudnn": "crash"}, {}, "You are protected.", "avoids the faults"),
        ({"conv2d cudnn": "crash"}, {"conv2d": "cudnn"}, PARTLY, "Your settings"),
        ({"conv2d": "wrong"}, {}, PARTLY, "no way around a fault in convolution"),
        ({"conv2d": "inconclusive"}, {}, PARTLY, "no answer"),
        ({"*": "inconclusive"}, {}, "You are not protected.", "could not run"),
    ],
)
def test_only_the_protected_are_told_so(statuses, routes, headline, detail):
    found = report(statuses)
    said = standing(found, decide(found, from_arguments(routes=routes)))
    assert (said.headline, detail in said.detail) == (headline, True)
    assert (NVIDIA.name in str(said)) == (detail != "could not run")


def test_a_card_that_torch_cannot_use_is_not_called_protected():
    found = report({}, (CPU,))
    found = replace(found, environment=replace(found.environment, devices=(replace(RADEON, id=None), CPU)))
    assert standing(found, decide(found)).headline == "Your graphics card is not in use."


@pytest.mark.parametrize(
    ("status", "answer"),
    [("ok", True), ("inconclusive", None), *((each, False) for each in ("wrong", "slow", "unsupported"))],
)
@pytest.mark.parametrize("dtype", [torch.float16, "float16", "fp16"])
def test_works_answers_for_that_route_and_dtype_alone(status, answer, dtype):
    found = report({"sdpa flash float16": status})
    policy = decide(found)
    assert works(found, policy, "sdpa", "flash", dtype, None) is answer
    assert works(found, policy, "sdpa", "flash", torch.bfloat16, None) is True
    assert works(found, policy, "sdpa", "math", dtype, None) is True


def test_works_is_none_for_what_was_not_tested_and_false_for_what_is_absent():
    found = report({}, (RADEON,))
    policy = decide(found)
    assert works(found, policy, "sdpa", "flash", torch.float8_e4m3fn, None) is None
    assert works(found, policy, "sdpa", "flash", "fp16", "cuda:1") is None
    assert works(None, Policy(), "sdpa", "flash", "fp16", None) is None
    assert works(found, policy, "sdpa", "cudnn", "fp16", None) is False


def test_works_heeds_every_card_and_what_an_app_has_met():
    cards = NVIDIA, replace(NVIDIA, id="cuda:1")
    found = replace(report({}, cards), results=results({"sdpa flash * cuda:1": "crash"}, cards))
    policy = decide(
        found, stored=[Decision("cuda:0", "sdpa", "float16", ("cudnn",), ("math",), "", "learned")]
    )
    answers = [works(found, policy, "sdpa", "flash", "fp16", each) for each in ("cuda:0", "cuda", None)]
    assert answers == [True, False, False]
    assert [works(found, policy, "sdpa", "cudnn", "fp16", each.id) for each in cards] == [False, True]


@pytest.mark.parametrize(
    "asked", [("attention", "flash", "fp16"), ("sdpa", "flsh", "fp16"), ("sdpa", "flash", "fp61"), ([], 1, 2)]
)
def test_a_misspelt_question_is_refused(asked):
    with pytest.raises(ValueError, match="Use one of"):
        works(None, Policy(), *asked, None)
