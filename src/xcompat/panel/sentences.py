"""What the panel says. The page's script adds only headings and the labels of its buttons."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Literal

from xcompat.checking.outcome import CheckResult
from xcompat.diagnosis import Diagnosis
from xcompat.failures import classify
from xcompat.learning.crashes import LAST_TIME
from xcompat.ops import OPS
from xcompat.policy.model import Standing
from xcompat.policy.standing import PARTLY
from xcompat.probing.results import CheckFinding
from xcompat.store.routes import LearnedRule
from xcompat.text import Verbatim, capitalized, listing, printable, shorten

_LONGEST_LINE, _MOST_LINES = 1000, 12


@dataclass(frozen=True)
class Notice:
    tone: Literal["good", "doubtful", "bad"]
    title: str
    lines: tuple[str, ...]
    details: tuple[str, ...] = ()
    """Folded away at first."""
    offers_check: bool = False
    urgent: bool = False
    """Worth a message over the page while the panel is closed."""


def _tidy(lines: Iterable[str]) -> tuple[str, ...]:
    kept = [shorten(printable(line), _LONGEST_LINE) for line in dict.fromkeys(lines) if line]
    left_out = [f"There are {len(kept) - _MOST_LINES} more."] * (len(kept) > _MOST_LINES)
    return (*kept[:_MOST_LINES], *left_out)


def after_a_crash(said: Sequence[str]) -> Notice | None:
    """From what the console was told at the start, less the lines about waiting."""
    account = dropwhile(lambda line: not line.startswith(LAST_TIME), said)
    lines = _tidy(capitalized(line.removeprefix(LAST_TIME)) for line in account if not line.endswith("..."))
    return (
        Notice("doubtful", "The app crashed last time", lines[-1:], lines[:-1], urgent=True)
        if lines
        else None
    )


def not_a_number(node: str) -> Notice:
    lines = (
        f"{node} gave values that are not numbers (NaN), which show as black.",
        "A check finds the step that makes them, and mends it if the fault is in a kernel.",
    )
    return Notice("bad", "That image may be black", _tidy(lines), offers_check=True, urgent=True)


def failed(node: str, error: str, diagnoses: Sequence[Diagnosis]) -> Notice:
    stopped = tuple(map(Verbatim, _tidy([f"{node} stopped with {error.strip()}"])))
    causes = [each for each in diagnoses if each.severity != "harmless"]
    if not causes and classify(error) == "memory":
        fix = "Make the image or the batch smaller, use a tiled VAE node, or close other programs."
        return Notice("doubtful", "There was not enough memory", (fix,), stopped)
    if not causes:
        unknown = "xcompat does not know this error. A check shows whether a kernel is at fault."
        return Notice("doubtful", "The last run failed", (*stopped, unknown), offers_check=True)
    first, *others = causes
    button = ["Instead of typing the `check` command, you can press the button."] * (
        "xcompat check" in first.fix
    )
    if classify(error) == "dead":
        button.append("Restart the app first: after this error it cannot use the card.")
    rivals = (f"Less likely: {each.title}. {each.fix}" for each in others if each.alternative_to == first.id)
    lines, details = _tidy([first.fix, *button]), _tidy([*stopped, first.cause, *rivals])
    return Notice("bad", first.title, lines, details, first.handled or bool(button), urgent=True)


def checked(result: CheckResult) -> Notice:
    findings, summary = result.findings, result.summary()
    if not findings and not result.compared:
        return Notice("doubtful", "The check had nothing to compare", _tidy([summary]), urgent=True)
    messages = _tidy(each.message for each in sorted(findings, key=lambda each: each.mended))
    if not findings:
        return Notice("good", "The check found no fault", _tidy([summary]), urgent=True)
    if all(each.mended for each in findings):
        ops = listing(list(dict.fromkeys(OPS[each.op].words for each in findings)))
        lines = _tidy([f"The fault was in {ops}, and not in your model or your workflow.", summary])
        return Notice("good", "The check mended a fault", lines, messages, urgent=True)
    lines, details = messages[:1], (*messages[1:], *_tidy([summary]))
    return Notice("bad", "The check found a problem that it could not mend", lines, details, urgent=True)


def after_a_check(standing: Standing, findings: Sequence[CheckFinding]) -> Standing:
    """An overflow or a bad input is the workflow's, and says nothing against the card."""
    if standing.tone != "good" or not any(each.is_unmended_fault for each in findings):
        return standing
    return Standing("bad", PARTLY, "A check found a fault that xcompat has no way around.", standing.card)


def beside(standing: Standing, notices: Iterable[Notice]) -> Standing:
    """Above a run that went wrong, "found no fault" would read as a denial."""
    if standing.tone != "good" or not any(each.offers_check for each in notices):
        return standing
    return replace(standing, detail="xcompat's tests are samples. A check covers your own workflow.")


def learned(rule: LearnedRule) -> dict[str, str]:
    return {
        "id": rule.id,
        "title": capitalized(OPS[rule.call.op].words),
        "call": rule.call.describe(),
        "reason": rule.decision.reason.removesuffix(f" (learned route {rule.id})") + ".",
    }


def broke_down(what: str, error: Exception) -> Notice:
    return Notice("bad", f"{what} could not finish", _tidy([f"{type(error).__name__}: {error}"]), urgent=True)


def forgotten(call: str) -> Notice:
    return Notice("good", "Forgotten", _tidy([f"From the app's next start, {call} goes its usual way."]))
