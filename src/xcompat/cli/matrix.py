"""The probe's one screen: the machine, a matrix of ops and routes, and what it all means."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from xcompat.catalog import LIBRARY_ROUTES, OPS, routes_of
from xcompat.cli.machine import print_machine
from xcompat.policy import wording
from xcompat.policy.model import Policy
from xcompat.probing.results import FAULTS, Report, Result
from xcompat.text import printable, shorten

_STYLES = {"ok": "green", "slow": "yellow", "inconclusive": "yellow"}
_WORDS = {"inconclusive": "untested"}
_SHORT_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_ROWS = {"conv": "conv 1d/2d/3d", "conv_transpose": "conv_transpose 1d/2d/3d", "sdpa": "attention"}
_OURS = "xcompat"


def _cell(results: Sequence[Result]) -> Text:
    """The worst status, with its dtypes if others are fine."""
    tried = [result for result in results if result.status != "unsupported"]
    bad = [each for each in tried if each.status in FAULTS] or [each for each in tried if each.status != "ok"]
    if not bad:
        return Text("ok", _STYLES["ok"]) if tried else Text("-", "dim")
    status, dtypes = bad[0].status, dict.fromkeys(_SHORT_DTYPES[each.dtype] for each in bad)
    limits = f" {'/'.join(dtypes)}" if len(dtypes) < len({each.dtype for each in tried}) else ""
    return Text(_WORDS.get(status, status.upper()) + limits, _STYLES.get(status, "bold red"))


def _both_ways(results: Sequence[Result]) -> Text:
    forward = _cell([each for each in results if "backward" not in each.op])
    backward = _cell([each for each in results if "backward" in each.op])
    return forward if backward.plain in (forward.plain, "-") else Text.assemble(forward, ", back ", backward)


def _column(result: Result, runtime: str) -> str:
    if not any(route.builtin and route.name == result.route for route in routes_of(result.op, runtime)):
        return _OURS
    return "native" if result.route in ("blas", "math") else result.route


def _matrix(results: Sequence[Result], runtime: str) -> Table:
    cells: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        kind = OPS[result.op].kind.partition("_backward")[0]
        cells[_ROWS.get(kind, kind)][_column(result, runtime)].append(result)
    present = {column for row in cells.values() for column in row}
    columns = [
        name for name in (LIBRARY_ROUTES[runtime], "flash", "efficient", "native", _OURS) if name in present
    ]
    table = Table("", *columns, box=None, pad_edge=False)
    for name, row in cells.items():
        ours = [each for each in row[_OURS] if each.status == "ok"] or row[
            _OURS
        ]  # One working replacement is enough.
        table.add_row(name, *(_both_ways(ours if column == _OURS else row[column]) for column in columns))
    return table


def _evidence(results: Sequence[Result]) -> list[str]:
    """What the faulty kernels said, each message once."""
    said = {}
    for result in results:
        if result.status in FAULTS and not result.inferred:
            lines = [
                line.strip()
                for line in result.stderr.splitlines()
                if line.strip() and "panicked at" not in line
            ]
            words = f"{result.detail}: {lines[0]}" if lines and result.status == "crash" else result.detail
            said.setdefault(
                "".join(char for char in words if not char.isdigit()),
                f"{result.op} on {result.route}: {words}",
            )
    return [shorten(printable(line), 200) for line in said.values()][:3]


def _print_list(console: Console, title: str, lines: Sequence[str]) -> None:
    if lines:
        console.print(Text(f"\n{title}", "bold"))
        for line in lines:
            console.print(Padding(Text(line), (0, 0, 0, 2), expand=False))


def print_probe(console: Console, report: Report, policy: Policy) -> None:
    print_machine(console, report.environment)
    devices = {device.id: device for device in report.environment.devices}
    alike: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for name in dict.fromkeys(result.device for result in report.results):
        alike[
            tuple((*each.subject[1:], each.status) for each in report.results if each.device == name)
        ].append(name)
    for names in alike.values():
        console.print(Text(f"\n{', '.join(names)}", "bold") if len(policy.verified) > 1 else "")
        console.print(
            _matrix([each for each in report.results if each.device == names[0]], devices[names[0]].runtime)
        )
    _print_list(
        console,
        "What went wrong",
        [*wording.census_lines(report.census, report.results), *_evidence(report.results)],
    )
    _print_list(console, "What xcompat does", wording.changes(policy))
    if policy.stranded:
        verdict = Text(
            "Some operations have no working route. See any fix above, or ask for help with `xcompat report`.",
            "bold red",
        )
    elif not report.settled:
        verdict = Text(
            "The test is incomplete. Close other programs that use the GPU, and run it again.", "bold yellow"
        )
    elif any(result.status in FAULTS for result in report.results):
        verdict = Text(
            "Everything has a working route. Protect your app with `xcompat install FOLDER` or `xcompat run`.",
            "bold green",
        )
    else:
        verdict = Text("Everything works.", "bold green")
    if guards := len({guard.id for guard in policy.guards}):
        verdict.append(
            f" xcompat also guards against {guards} known fault{'s' * (guards > 1)} of unusual calls.",
            "not bold default",
        )
    console.print("", verdict, sep="\n")
