"""What a maintainer needs in a bug report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from xcompat import __version__
from xcompat.ops import DTYPES
from xcompat.pipeline.assessment import Assessment
from xcompat.policy import wording
from xcompat.policy.onnx import attempt_words
from xcompat.probing.results import FAULTS, Report, Result
from xcompat.records import to_json
from xcompat.reporting import checked_calls
from xcompat.reporting.blocks import Block, Code, Folded, Heading, Items, Table, Words, plain_table, section
from xcompat.reporting.matrix import LEGEND, matrices, onnx_line, status_words, verdict
from xcompat.reporting.reproducers import Reproducer, reproducers
from xcompat.reporting.stack import stack_facts
from xcompat.text import listing, shorten

_STDERR_LINES, _STDERR_WIDTH = 12, 400
_HOW_TO_RUN = Words(
    "To reproduce it without xcompat, save this as `fault.py` and run it with the app's Python, "
    "with `XCOMPAT_DISABLE=1` set if xcompat is installed in the app."
)


def _said(*texts: str) -> Code:
    lines = [shorten(line, _STDERR_WIDTH) for text in texts for line in text.splitlines() if line.strip()]
    return Code("\n".join(lines[:_STDERR_LINES] + ["[...]"] * (len(lines) > _STDERR_LINES)))


def _matrices(report: Report) -> Iterator[Block]:
    tables = matrices(report)
    for devices, table in tables.items():
        yield from (Heading(devices, 3), table) if len(tables) > 1 else (table,)
    if tables:
        yield Words(LEGEND, "quiet")


def _fault(reproducer: Reproducer) -> Iterator[Block]:
    result = reproducer.result
    yield Heading(reproducer.title, 3)
    inferred = " The probe inferred this from the descriptor." * result.inferred
    yield Words(f"Affects {wording.op_names(reproducer.ops)} in {listing(reproducer.dtypes)}.{inferred}")
    yield _said(result.detail, result.stderr)
    yield _HOW_TO_RUN
    yield Code(reproducer.script, "python")


def _providers(report: Report) -> Iterator[Block]:
    attempts = report.onnxruntime.attempts if report.onnxruntime else ()
    if line := onnx_line(report):
        yield Words(line)
    if any(each.status in FAULTS for each in attempts):
        rows = [
            [Words(attempt_words(each)), status_words(each.status), Words(each.case), Words(each.detail)]
            for each in attempts
        ]
        yield Table(["Provider", "Result", "Case", "Detail"], rows)
        yield from map(_said, dict.fromkeys(each.stderr for each in attempts if each.stderr))


def _timings(results: Sequence[Result]) -> Table:
    cells: dict[tuple[str, ...], dict[str, Words]] = defaultdict(dict)
    for result in results:
        timed = result.status == "ok" and result.seconds is not None
        cell = Words(f"{(result.seconds or 0) * 1000:.3f}") if timed else status_words(result.status)
        cells[result.device, result.op, result.route][result.dtype] = cell
    absent = status_words("unsupported")
    rows = [[*map(Words, key), *(row.get(dtype, absent) for dtype in DTYPES)] for key, row in cells.items()]
    return Table(["Device", "Op", "Route", *DTYPES], rows)


def _details(found: Assessment) -> Iterator[Block]:
    report, policy = found.report, found.policy
    libraries = [(each.name, each.version or "", each.path or "") for each in report.environment.libraries]
    trials = [(each.id, "kept" if each.kept else "dropped", each.reason) for each in report.trials]
    witnesses = [(each.quirk, each.device, each.status, each.detail) for each in report.witnesses]
    checks = [(*each.subject[:3], each.status, each.detail) for each in report.checks if each.status != "ok"]
    guards = list(dict.fromkeys((each.id, each.reason) for each in policy.guards))
    tables = {
        "Timings: milliseconds for one small call, once warm": _timings(report.results),
        "Timings after the repairs": _timings(report.repaired.results if report.repaired else ()),
        "Repairs that were tried": plain_table(["Repair", "Outcome", "Reason"], trials),
        "Checks that did not pass with the routes in place": plain_table(
            ["Device", "Op", "dtype", "Result", "Detail"], checks
        ),
        "Known faults that were looked for": plain_table(["Fault", "Device", "Result", "Detail"], witnesses),
        "Guards against known faults": plain_table(["Guard", "Reason"], guards),
        "Library files": plain_table(["Library", "Version", "Path"], libraries),
    }
    return (Folded(title, table) for title, table in tables.items() if table.rows)


def document(found: Assessment) -> list[Block]:
    report, policy = found.report, found.policy
    findings = [f"{finding.problem} Fix: {finding.fix}" for finding in report.environment.findings]
    faults = [block for reproducer in reproducers(report) for block in _fault(reproducer)]
    return [
        Heading("xcompat report", 1),
        verdict(report, policy),
        *section("Machine", plain_table(["Part", "Found"], list(stack_facts(report).items()))),
        *section("Problems with the installation", Items(findings)),
        *section("Results", *_matrices(report)),
        *section("What xcompat does", Items(wording.changes(policy))),
        *section("Faults", Items(wording.census_lines(report.census, report.results)), *faults),
        *section("Found in the app's own calls", *checked_calls.blocks(report.check_findings, _HOW_TO_RUN)),
        *section("onnxruntime", *_providers(report)),
        *section("Details", *_details(found)),
        Words(
            f"Written by xcompat {__version__} from a probe of {report.seconds:g} s. "
            "User names, home folders and host names are removed.",
            "quiet",
        ),
    ]


def document_json(found: Assessment) -> dict[str, Any]:
    scripts = [checked_calls.script_for(each) for each in found.report.check_findings]
    return {
        **found.to_json(),
        "reproducers": to_json(reproducers(found.report)),
        "check_reproducers": scripts,
    }
