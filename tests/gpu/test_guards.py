"""Valid calls that a healthy stack gets wrong are right under configure()."""

from dataclasses import replace

import pytest

import xcompat
from xcompat.ops import QUIRKS
from xcompat.policy.quirks import concerns
from xcompat.policy.tasks import Install
from xcompat.probing.tasks import AS_THE_APP, Case, TorchWorker

pytestmark = pytest.mark.gpu


def test_the_odd_calls(rig):
    stock, protected = rig.stock_and_protected("healthy", "odd_calls")
    assert protected == {}
    if not stock:
        pytest.skip("all are right with xcompat, but this stack needs no guard for them")


def test_every_witness_is_right_on_every_backend():
    report = xcompat.probe("cuda:0")
    device = report.environment.devices[0]
    statuses = {}
    with TorchWorker(report.setup, 120) as worker:
        worker.use(device, [Install(xcompat.decide(report))])
        for quirk in filter(lambda each: concerns(each, device), QUIRKS):
            for number, call in enumerate(quirk.witnesses()):
                for route in quirk.routes:
                    case = Case(
                        replace(call, device="cuda:0"),
                        AS_THE_APP,
                        within=route,
                        runs=1,
                    )
                    statuses[quirk.id, number, route] = worker.run(case)
    assert {
        name: reply for name, reply in statuses.items() if reply.status not in ("ok", "unsupported")
    } == {}
    reached = {name[0] for name, reply in statuses.items() if reply.status == "ok"}
    # torch itself keeps a batch norm of that size off cuDNN.
    assert {name[0] for name in statuses} - reached <= {"batch-norm-limit"}
