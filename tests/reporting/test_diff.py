import copy
import json

import pytest
from support import reports

from xcompat.probing.results import Witness
from xcompat.records import to_json


def with_status(body, status, route="cudnn"):
    body = copy.deepcopy(body)
    for result in body["results"]:
        if (result["op"], result["dtype"], result["route"]) == ("conv2d", "float16", route):
            result["status"] = status
    return body


def compared(report, old, new):
    done = report("--diff", "--json", old, new)
    body = json.loads(done.out)
    assert done.code == body["regression"] == bool(body["broke"])
    return body


def test_an_upgrade_that_breaks_and_the_one_that_mends(report, healthy, broken):
    broken["environment"]["torch"]["version"] = "2.12.0"
    worse, better = compared(report, healthy, broken), compared(report, broken, healthy)
    assert worse["stack"] == [{"name": "torch", "old": "2.11.0+cu130", "new": "2.12.0"}]
    ops = {"conv_transpose1d", "conv_transpose2d", "conv1d_backward_data", "conv2d_backward_data"}
    assert {each["op"] for each in worse["broke"]} == {each["op"] for each in better["mended"]} == ops
    assert worse["mended"] == better["broke"] == []
    done = report("--diff", healthy, json.dumps(broken).encode("utf-16"))
    assert done.code == 1
    assert "| conv_transpose1d/2d | cudnn | float32, float16, bfloat16 | ok | **CRASH** |" in done.out


def test_an_old_fault_is_no_regression(report, broken):
    assert report("--diff", broken, broken)[:2] == (0, "# xcompat: what changed\n\n**No change.**\n")


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        *(("ok", status, "broke") for status in ("error", "crash", "hang", "wrong", "slow", "unsupported")),
        ("unsupported", "crash", "broke"),
        ("slow", "wrong", "broke"),
        ("slow", "ok", "mended"),
        ("ok", "inconclusive", "other"),
        ("inconclusive", "crash", "other"),
        ("crash", "inconclusive", "other"),
        ("crash", "hang", "other"),
        ("unsupported", "ok", "other"),
    ],
)
def test_each_change_of_status(report, healthy, old, new, kind):
    body = compared(report, with_status(healthy, old), with_status(healthy, new))
    assert [name for name in ("broke", "mended", "other") if body[name]] == [kind]


def test_losing_the_gpu_is_a_regression_and_gaining_it_is_not(report, healthy):
    on_cpu = healthy | {"results": [{"op": "matmul", "route": "blas", "dtype": "float32", "status": "ok"}]}
    assert compared(report, healthy, on_cpu)["broke"][0]["device"] == "cuda:0"
    assert compared(report, healthy, healthy | {"results": [], "finished": False})["broke"]
    assert not compared(report, on_cpu, healthy)["broke"]


def test_an_interrupted_probe_blames_nothing(report, healthy, broken):
    part = healthy | {"results": healthy["results"][:5], "finished": False}
    assert not compared(report, healthy, part)["broke"]
    assert not compared(report, part, broken)["broke"]


def test_onnxruntime_and_known_faults_count(report, healthy):
    def having(status):
        attempt = {"provider": "CUDAExecutionProvider", "options": {}, "status": status}
        witness = {"quirk": "attention-empty", "device": "cuda:0", "status": status}
        return healthy | {"onnxruntime": {"version": "1.20", "attempts": [attempt]}, "witnesses": [witness]}

    broke = compared(report, having("ok"), having("error"))["broke"]
    assert {each["op"] for each in broke} == {"onnxruntime", "attention-empty"}
    assert not compared(report, healthy, having("error"))["broke"]


def test_an_op_that_loses_its_last_route_is_a_regression(report, healthy):
    check = {"op": "conv2d", "route": "policy", "dtype": "float16", "status": "wrong", "device": "cuda:0"}
    assert compared(report, healthy, healthy | {"checks": [check]})["broke"][0]["route"] == "any"


def saved(statuses, witness):
    found = reports.report(statuses, (reports.CPU,), witnesses=(Witness("attention-scale", "cpu", witness),))
    return to_json(found)


@pytest.mark.parametrize("hidden", ["unsupported", "ok"])
def test_a_fault_that_a_repair_uncovers_is_no_regression(report, hidden):
    bad = saved(
        {"sdpa* flash": "wrong", "conv* onednn": "crash", "conv2d transposed_conv": "unsupported"}, hidden
    )
    good = saved({"conv2d transposed_conv": "slow"}, "wrong")
    assert not compared(report, bad, good)["broke"]
    assert not compared(report, good, bad)["mended"]
    assert "| Known fault | Guard |" in report("--diff", bad, good).out
    assert compared(report, saved({}, "ok"), saved({}, "wrong"))["broke"]
