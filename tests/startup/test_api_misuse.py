"""The public functions, given what a newcomer might pass."""

import io

import pytest
from support.logs import sample
from support.reports import report

import xcompat
from xcompat.diagnosis import explain_stream


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: xcompat.decide("bad.json"), "takes the Report"),
        (lambda: xcompat.decide({"results": []}), "takes the Report"),
        (lambda: xcompat.decide(report().environment), "takes the Report"),
        (lambda: xcompat.decide(report(), {"routes": {}}), "`settings` must"),
        (lambda: xcompat.configure(watch=print), "must be an xcompat.calls.Watch"),
        (lambda: xcompat.configure(flags={"cudnn": False}), "Did you mean 'cudnn.enabled'"),
        (lambda: xcompat.configure(routes={"conv2d cuda": "native"}), "conv2d cuda:0 = native"),
        (lambda: xcompat.explain("text", report="probe.json"), "`report`"),
        (lambda: explain_stream("error.log"), "an open file"),
        (lambda: explain_stream(io.TextIOWrapper(io.BytesIO(b"\xff\xfe"), "utf-8")), "'rb'"),
    ],
)
def test_a_wrong_argument_is_named(call, advice):
    with pytest.raises(ValueError, match=advice):
        call()


def test_a_log_may_be_open_as_text():
    assert explain_stream(io.StringIO(sample("zluda-descriptor")))[0].id == "zluda-descriptor"


def test_a_report_prints_as_one_short_line():
    text = str(report({"conv2d cudnn": "crash"}))
    assert len(text) < 100 and "3 crash; faults in conv2d" in text
