"""What a check has seen so far. No torch."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from xcompat.probing.results import CheckFinding
from xcompat.text import counted, listing

_NAMED_OPS = 6


@dataclass
class CheckResult:
    calls: int = 0
    """Each was scanned for NaN and infinity."""
    compared: int = 0
    """Those that were also compared with float64."""
    findings: list[CheckFinding] = field(default_factory=list)
    unchecked: dict[str, list[str]] = field(default_factory=dict)
    """For each reason why calls were not compared, their ops."""
    stray_nan: str = ""
    """Where the latest NaN that no kernel is to blame for began. The app may have meant it, or cleared it."""

    def skip(self, op: str, reason: str) -> None:
        if op not in (ops := self.unchecked.setdefault(reason, [])):
            ops.append(op)

    def summary(self) -> str:
        if not self.calls:
            return " ".join(["No call was checked. Make an image while the check is on.", *self._gaps()])
        seen = f"Checked {counted(self.calls, 'call')}, and compared {self.compared} of them with the right answer."
        mended = sum(each.mended for each in self.findings)
        found = f"Found {counted(len(self.findings), 'problem')}, and mended {mended or 'none'}."
        clean = "None was wrong."
        if self.stray_nan:
            clean += f" NaN appeared, which matters only if it is in your result. {self.stray_nan}"
        return " ".join([seen, found if self.findings else clean, *self._gaps()])

    def _gaps(self) -> list[str]:
        def named(ops: list[str]) -> str:
            more = len(ops) - _NAMED_OPS
            return listing([*ops[:_NAMED_OPS], *[f"{more} more"] * (more > 0)])

        return [f"Not compared, as {reason}: {named(ops)}." for reason, ops in self.unchecked.items()]


def merged(messages: Iterable[object]) -> CheckResult:
    """The results among `messages`, which the processes of one app have sent."""
    whole = CheckResult()
    for each in (each for each in list(messages) if isinstance(each, CheckResult)):
        whole.calls += each.calls
        whole.compared += each.compared
        whole.findings += each.findings
        whole.stray_nan = whole.stray_nan or each.stray_nan
        for reason, op in ((reason, op) for reason, ops in each.unchecked.items() for op in ops):
            whole.skip(op, reason)
    return whole
