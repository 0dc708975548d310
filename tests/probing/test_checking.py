"""The check of the whole policy, against a scripted stand-in for the worker and a synthetic report."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.reports import NVIDIA, report

from xcompat import decide
from xcompat.pipeline.policy_check import checked
from xcompat.probing.supervisor import Reply
from xcompat.probing.tasks import CaseReply

TWIN = replace(NVIDIA, id="cuda:1")


class Worker:
    """`op` fails in float32 until the installed policy avoids `route`."""

    def __init__(self, op, route):
        self._subject, self._route = ("cuda:0", op, "float32"), route

    def use(self, device, then):
        self._mended = any(
            (each.device, each.op, each.dtype) == self._subject and self._route not in each.routes
            for each in then[0].policy.decisions
        )

    def open(self):
        return Reply()

    def run(self, task):
        call = task.call
        if (call.device, call.op, call.dtype) == self._subject and not self._mended:
            return CaseReply("crash", "aborted")
        return CaseReply()


def check(statuses, op, route):
    session = SimpleNamespace(
        worker=Worker(op, route), devices=(NVIDIA, TWIN), models=lambda: [(NVIDIA, [TWIN])]
    )
    return checked(report(statuses, (NVIDIA, TWIN)), session)


@pytest.mark.parametrize(
    ("statuses", "flaky", "chosen"),
    [({}, "cudnn", "forward_conv"), ({"conv_transpose2d cudnn float32": "crash"}, "forward_conv", "native")],
)
def test_a_route_that_fails_only_now_gives_way_to_the_next(statuses, flaky, chosen):
    policy = decide(check(statuses, "conv_transpose2d", flaky))
    assert [(each.device, each.routes[:1]) for each in policy.decisions] == [
        ("cuda:0", (chosen,)),
        ("cuda:1", (chosen,)),
    ]


def test_no_route_is_blamed_if_the_next_fails_too():
    found = check({}, "conv2d", "matmul")
    assert {result.status for result in found.results} == {"ok"}
    assert {each.op for each in decide(found).stranded} == {"conv2d"}
