"""The probe's one screen: the machine, a matrix of ops and routes, and what it all means."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import rich.table
from rich.console import Console
from rich.text import Text

from xcompat.catalog import OPS, route_words
from xcompat.cli.machine import print_machine
from xcompat.policy import wording
from xcompat.policy.model import Policy
from xcompat.probing.results import FAULTS, Report, Result
from xcompat.reporting.blocks import Table
from xcompat.reporting.matrix import LEGEND, capitalized, matrices, onnx_line, verdict
from xcompat.text import printable, shorten

_STYLES = {"plain": "", "quiet": "dim", "good": "green", "doubtful": "yellow", "bad": "bold red"}


def _table(matrix: Table) -> rich.table.Table:
    table = rich.table.Table(*matrix.columns, box=None, pad_edge=False)
    for row in matrix.rows:
        table.add_row(*(Text(cell.text, _STYLES[cell.tone]) for cell in row))
    return table


def _evidence(results: Sequence[Result]) -> list[str]:
    """What the faulty kernels said, each message once."""
    said: dict[str, str] = {}
    for result in results:
        if result.status in FAULTS and not result.inferred:
            lines = [line.strip() for line in result.stderr.splitlines() if "panicked at" not in line]
            first = next(filter(None, lines), "") if result.status == "crash" else ""
            words = f"{result.detail}: {first}" if first else result.detail
            said.setdefault(
                "".join(char for char in words if not char.isdigit()),
                f"{capitalized(OPS[result.op].words)} on {route_words(result.op, result.route)}: {words}",
            )
    return [shorten(line, 200) for line in said.values()][:3]


def _print_list(console: Console, title: str, lines: Sequence[str]) -> None:
    if lines:
        console.print(Text(f"\n{title}", "bold"))
        for line in lines:
            item = textwrap.fill(
                printable(line),
                max(console.width, 20),
                initial_indent="- ",
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
            console.print(item, soft_wrap=True)


def _next_step(report: Report, policy: Policy) -> str:
    if policy.stranded:
        return "Try any fix above. To ask for help, share what `xcompat report` prints."
    if not report.settled:
        return "Close other programs that use the GPU, then run `xcompat probe` again."
    if any(result.status in FAULTS for result in report.results):
        return "Next, protect your app: `xcompat install FOLDER`, with the app's folder."
    if guards := len({guard.id for guard in policy.guards}):
        return f"To guard an app against {guards} rare known fault{'s' * (guards > 1)}: `xcompat install FOLDER`."
    return ""


def print_probe(console: Console, report: Report, policy: Policy) -> None:
    print_machine(console, report.environment)
    for devices, matrix in matrices(report, brief=True).items():
        console.print(Text(f"\n{devices}", "bold") if len(policy.verified) > 1 else "")
        console.print(_table(matrix))
    console.print(LEGEND, style="dim")
    if providers := onnx_line(report):
        console.print(printable(providers))
    faults = [*wording.census_lines(report.census, report.results), *_evidence(report.results)]
    _print_list(console, "What went wrong", faults)
    _print_list(console, "What xcompat does", wording.changes(policy))
    words = verdict(report, policy)
    console.print(Text(f"\n{words.text}", f"bold {_STYLES[words.tone]}"))
    if step := _next_step(report, policy):
        console.print(step)
