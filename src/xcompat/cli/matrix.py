"""The probe's one screen: the machine, a matrix of ops and routes, and what it all means."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import rich.table
from rich.console import Console
from rich.text import Text

from xcompat.cli import hints
from xcompat.cli.machine import print_machine
from xcompat.launchers.adapters import app_at, existing
from xcompat.launchers.installing import is_installed
from xcompat.ops import OPS, route_words
from xcompat.policy import wording
from xcompat.policy.model import Policy
from xcompat.probing.results import FAULTS, Report
from xcompat.reporting.blocks import Table
from xcompat.reporting.matrix import LEGEND, device_of, is_torchs_own, matrices, onnx_line, verdict
from xcompat.text import Verbatim, as_typed, capitalized, counted, listing, printable, shorten

_STYLES = {"plain": "", "quiet": "dim", "good": "green", "doubtful": "yellow", "bad": "bold red"}
_SPARE_KERNELS = (
    "Its own Triton kernels work here too. `xcompat tune -- COMMAND` chooses them where they are faster, "
    "as they may be where the app has switched the library off."
)


def _print_matrix(console: Console, matrix: Table) -> None:
    columns = zip(matrix.columns, *([cell.text for cell in row] for row in matrix.rows), strict=True)
    widths = [max(map(len, " ".join(column).split())) for column in columns]
    if sum(widths) + 2 * (len(widths) - 1) <= console.width:
        table = rich.table.Table(box=None, pad_edge=False)
        for title, width in zip(matrix.columns, widths, strict=True):
            table.add_column(title, min_width=width, overflow="fold")
        for row in matrix.rows:
            table.add_row(*(Text(cell.text, _STYLES[cell.tone]) for cell in row))
        console.print(table)
        console.print(LEGEND, style="dim")
        return
    for name, *cells in matrix.rows:  # Too narrow for columns.
        console.print(Text(name.text))
        for title, cell in zip(matrix.columns[1:], cells, strict=True):
            if cell.tone != "quiet":
                console.print(Text.assemble(f"  {title}: ", (cell.text, _STYLES[cell.tone])))


def _evidence(report: Report) -> list[Verbatim]:
    """What the faulty kernels said, each message once, with the ops nearest to its cause."""
    faults = [each for each in report.results if each.status in FAULTS and not each.inferred]
    # A substitute fails because one of torch's kernels does, and many of those lean on matrix products.
    own = [each for each in faults if is_torchs_own(each, device_of(report, each.device).runtime)]
    said: dict[str, tuple[str, dict[str, None]]] = {}
    for result in sorted(own or faults, key=lambda each: each.route != "blas"):
        lines = [line.strip() for line in result.stderr.splitlines() if "panicked at" not in line]
        first = next(filter(None, lines), "") if result.status == "crash" else ""
        words = f"{result.detail}: {first}" if first else result.detail
        _, subjects = said.setdefault("".join(char for char in words if not char.isdigit()), (words, {}))
        subjects[f"{OPS[result.op].words} on {route_words(result.op, result.route)}"] = None
    return [Verbatim(shorten(f"{_some(list(ops))}: {words}", 240)) for words, ops in said.values()][:3]


def _some(subjects: list[str]) -> str:
    return capitalized(listing(subjects if len(subjects) < 3 else [subjects[0], f"{len(subjects) - 1} more"]))


def _print_list(console: Console, title: str, lines: Sequence[str]) -> None:
    if lines:
        console.print(Text(f"\n{title}", "bold"))
        wrapper = textwrap.TextWrapper(max(console.width, 20), initial_indent="- ", subsequent_indent="  ")
        wrapper.break_long_words = wrapper.break_on_hyphens = False
        for line in lines:
            # The terminal wraps a path, so that it can be copied in one piece.
            has_a_path = as_typed(line) != line
            shown = f"- {printable(line)}" if has_a_path else Verbatim(wrapper.fill(printable(line)))
            console.print(shown, soft_wrap=True)


def _tuned_choices(policy: Policy) -> list[str]:
    firm = (each for each in policy.decisions if each.source in ("user", "learned"))
    overruled = {(each.device, each.op, each.dtype) for each in firm if each.only is None}
    tuned = (each for each in policy.decisions if each.source == "tuned")
    ops = [each.op for each in tuned if (each.device, each.op, each.dtype) not in overruled]
    if not ops:
        used = {(each.op, route) for each in policy.decisions for route in each.routes}
        spare = (
            name
            for routes in policy.verified.values()
            for name, each in routes.items()
            if "triton" in each and (name.split()[0], "triton") not in used
        )
        return [_SPARE_KERNELS] * any(spare)
    kinds = f"{counted(len(ops), 'kind')} of call ({wording.op_names(dict.fromkeys(ops))})"
    return [f"Tuning found a faster route for {kinds}. `xcompat tune --reset` undoes that."]


def _on_findings(report: Report, app: str | None) -> str:
    if any(each.is_unmended_fault for each in report.check_findings):
        return f"{hints.command('report', app)} shows the finding. Share it to ask for help."
    if report.check_findings:
        return f"{hints.command('report', app)} shows the finding, and `xcompat learned --forget-findings` clears it."
    return ""


def _next_step(report: Report, policy: Policy, app: str | None) -> str:
    folder = app if app and app_at(existing(app)) else None
    install = f"`xcompat install {hints.quoted(folder) if folder else 'FOLDER'}`"
    if policy.stranded:
        fix = "Try the fix above. " if report.environment.findings else ""
        check = "`xcompat check -- COMMAND` tries more routes, on the calls of your own run. "
        return f"{fix}{check}To ask for help, share what {hints.command('report', app)} prints."
    if policy.allows_a_fault:
        return f"Remove that route from {printable(policy.settings_file)}."
    if not report.settled:
        return f"Close other programs that use the GPU, then run {hints.command('probe', app)} again."
    if folder and is_installed(existing(folder)):
        return "xcompat is installed in this app. Start it as you usually do."
    learned = any(decision.source == "learned" for decision in policy.decisions)
    if learned or any(result.status in FAULTS for result in report.results):
        return f"Next, protect your app: {install}, or `xcompat run -- COMMAND`."
    if guards := len({guard.id for guard in policy.guards}):
        return f"To guard an app against {counted(guards, 'rare known fault')}: {install}."
    return ""


def print_probe(
    console: Console, report: Report, policy: Policy, python: str | None = None, app: str | None = None
) -> None:
    print_machine(console, report.environment, python)
    for devices, matrix in matrices(report, brief=True).items():
        console.print(Text(f"\n{devices}", "bold") if len(policy.verified) > 1 else "")
        _print_matrix(console, matrix)
    if providers := onnx_line(report):
        console.print(printable(providers))
    faults = [*wording.census_lines(report.census, report.results), *_evidence(report)]
    _print_list(console, "What went wrong", faults)
    _print_list(console, "What xcompat does", [*wording.changes(policy), *_tuned_choices(policy)])
    words = verdict(report, policy)
    console.print(Text(f"\n{as_typed(words.text)}", f"bold {_STYLES[words.tone]}"), soft_wrap=True)
    for step in filter(None, (_on_findings(report, app), _next_step(report, policy, app))):
        console.print(step, soft_wrap=True)
    if python and not app:
        console.print(hints.OWN_PYTHON, soft_wrap=True)
