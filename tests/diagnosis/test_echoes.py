"""A log that holds xcompat's own diagnosis reads as it does without it."""

import io
import json
import textwrap
from pathlib import Path

import pytest
from rich.console import Console

from xcompat import explain
from xcompat.cli.diagnoses import print_diagnoses
from xcompat.diagnosis import examine_stream
from xcompat.diagnosis.explaining import explain_run

WORDINGS = (Path(__file__).parent / "data" / "wordings.jsonl").read_text(encoding="utf-8")
LOGS = [json.loads(line)["log"] for line in WORDINGS.splitlines()]
CUDNN = "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED\n"


def printed(log, protected=False):
    output = io.StringIO()
    print_diagnoses(Console(file=output), explain_run(log, protected), protected)
    return output.getvalue()


def verdicts(log):
    return [(each.id, each.fix, each.reasons) for each in explain(log)]


@pytest.mark.parametrize("width", [10_000, 120, 80])
def test_the_advice_in_a_log_changes_no_diagnosis(width):
    def with_advice(log):
        lines = (part for line in printed(log).splitlines() for part in textwrap.wrap(line, width))
        return "\n".join([log, *lines])

    assert [log for log in LOGS if verdicts(with_advice(log)) != verdicts(log)] == []


def test_what_follows_the_advice_still_counts():
    later = "MIOpen Error: Cannot open database file:a.ukdb\n"
    assert verdicts(CUDNN + printed(CUDNN) + later) == verdicts(CUDNN + later)


def test_a_diagnosis_pasted_alone_is_read_by_the_error_that_it_quotes():
    assert verdicts(printed(CUDNN)) == verdicts(CUDNN)


@pytest.mark.parametrize("protected", [False, True])
def test_run_is_no_remedy_for_a_log_that_failed_under_it(protected):
    found = examine_stream(io.BytesIO((CUDNN + printed(CUDNN, protected)).encode()))
    assert (found.protected, "`xcompat run" not in found.diagnoses[0].fix) == (protected, protected)
