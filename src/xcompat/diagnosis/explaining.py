"""The stages of a diagnosis, joined."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO

from xcompat.detection.model import Environment
from xcompat.diagnosis import advice, matching, own_messages, ranking, reading, tracebacks
from xcompat.diagnosis.context import Context, read_context
from xcompat.diagnosis.excerpts import excerpts
from xcompat.diagnosis.knowledge import Severity, knowledge
from xcompat.diagnosis.locations import Location
from xcompat.diagnosis.normalising import Page
from xcompat.errors import UsageError
from xcompat.probing.results import Report
from xcompat.text import printable

_EVIDENCE_LINES = 8
_BEYOND_REACH = frozenset(["in-fused", "in-xformers", "in-aimdo"])
"""Calls that do not go through torch's ops."""


@dataclass(frozen=True)
class Diagnosis:
    id: str
    title: str
    severity: Severity
    """'fatal' stops the work, 'warning' lets it go on worse, and 'harmless' needs nothing."""
    cause: str
    fix: str
    evidence: tuple[str, ...]
    """The log's lines that show it."""
    handled: bool
    """Whether `configure()` deals with it."""
    reasons: tuple[str, ...] = ()
    """What else, in the log or on this machine, speaks for this cause."""
    alternative_to: str | None = None
    """The id of a likelier diagnosis of the same message."""
    app: str = "FOLDER"
    """What to give `--app`, quoted for the shell."""
    run_helps: bool = False
    """Whether starting the app with `xcompat run` is among its remedies."""


@dataclass(frozen=True)
class Explanation:
    diagnoses: tuple[Diagnosis, ...]
    set_aside: tuple[Diagnosis, ...] = ()
    """Warnings in a log that fails for a reason outside the GPU stack."""
    other_error: str | None = None
    """The log's last error, if no signature knows it."""
    protected: bool = False
    """The app failed under `xcompat run`, which is then left out of the fixes."""
    next_steps: tuple[str, ...] = ()
    """Where there is no diagnosis, the commands that can find one."""


def explain(
    text: str | bytes, *, environment: Environment | None = None, report: Report | None = None
) -> list[Diagnosis]:
    """Diagnose a log's text, likeliest first. The list is empty if it shows no GPU-stack problem."""
    if isinstance(text, (bytes, bytearray)):
        return explain_stream(io.BytesIO(text), environment=environment, report=report)
    if not isinstance(text, str):
        raise UsageError(f"explain() takes a log's text or bytes, not {type(text).__name__}. Read it first.")
    reading.check_size(len(text))
    return explain_stream(io.StringIO(text), environment=environment, report=report)


def explain_stream(
    stream: IO[bytes] | IO[str], *, environment: Environment | None = None, report: Report | None = None
) -> list[Diagnosis]:
    """As `explain`, for an open file or a pipe, in bounded memory. Binary mode copes with any encoding."""
    if not hasattr(stream, "read"):
        raise UsageError(f"explain_stream() takes an open file, not {type(stream).__name__}. Open it first.")
    return list(_examine(_read(stream), environment, report).diagnoses)


def examine_stream(
    stream: IO[bytes], probe: Callable[[], Report] | None = None, location: Location | None = None
) -> Explanation:
    """As `explain_stream`, with what was found besides. `probe` runs only once the log has been accepted."""
    return _examine(_read(stream), None, probe() if probe else None, location=location)


def explain_run(output: str, protected: bool, report: Report | None = None) -> list[Diagnosis]:
    """For the end of an app's output under `xcompat run`. `protected` says that xcompat reached its Python."""
    return list(_examine(_read(io.StringIO(output)), None, report, protected).diagnoses)


def _read(stream: IO[bytes] | IO[str]) -> Page:
    wanted = [phrase for symptom in knowledge().symptoms for phrase in symptom.phrases]
    wanted += [phrase for clue in knowledge().clues if clue.scope == "log" for phrase in clue.phrases]
    try:
        return Page(excerpts(reading.text_blocks(stream), wanted))
    except UnicodeError as error:
        raise UsageError(f"The log was opened with the wrong encoding ({error}). Use mode 'rb'.") from None


def _examine(
    page: Page,
    environment: Environment | None,
    report: Report | None,
    protected: bool = False,
    location: Location | None = None,
) -> Explanation:
    if not isinstance(environment, Environment | None) or not isinstance(report, Report | None):
        raise UsageError("`environment` takes what xcompat.detect() returns, and `report` what probe() does.")
    environment = environment or (report.environment if report else None)
    page = own_messages.without_echoes(page)
    context = read_context(page, environment, location)
    hits = matching.find_hits(page)
    hits = sorted(hits + tracebacks.package_hits(page, hits), key=lambda hit: hit.start)
    candidates = ranking.rank(
        page, hits, context.clues | matching.log_clues(page), context, environment, report
    )
    if candidates and not protected:
        protected = own_messages.got_past_xcompat(page, candidates[0].hits[0].start)
    explained = {hit.symptom for candidate in candidates for hit in candidate.hits}
    other = matching.last_other_error(page, [hit for hit in hits if hit.symptom in explained])
    diagnoses = tuple(_describe(candidates, page, context, protected))
    place, words = (other[0], printable(other[1])) if other else (0, None)
    # Only a fatal fault, or a warning that came after the other error, can be what the user is after.
    if diagnoses and (
        other is None
        or any(
            each.severity == "fatal" or (each.severity == "warning" and each.hits[0].start > place)
            for each in candidates
        )
    ):
        return Explanation(diagnoses, (), words, protected)
    return Explanation((), diagnoses, words, protected, _next_steps(context))


def _next_steps(context: Context) -> tuple[str, ...]:
    return (
        "A black or noisy image, a hang or a bare crash leaves no cause in the log.",
        f"To find the op behind it, start the app with {advice.started_with('check', context)}.",
        f"To test the app's GPU stack, run `xcompat probe --app {advice.app_argument(context)}`.",
        f"To protect the app from then on, start it with {advice.started_with('run', context)}.",
    )


def _evidence(hits: Iterable[matching.Hit], page: Page) -> tuple[str, ...]:
    spans: list[tuple[int, int]] = []
    for start, end in sorted((hit.start, hit.end) for hit in hits):
        if spans and start <= spans[-1][1]:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    lines = dict.fromkeys(printable(line) for span in spans for line in page.quote(*span))
    return tuple(lines)[:_EVIDENCE_LINES]


def _describe(
    candidates: list[ranking.Candidate], page: Page, context: Context, protected: bool
) -> Iterable[Diagnosis]:
    likeliest: dict[str, str] = {}
    for candidate in candidates:
        signature, clues = candidate.signature, candidate.clues
        package = tracebacks.package_at(page, candidate.hits[0])
        is_beyond_reach = bool(clues & _BEYOND_REACH and signature.ops)
        yield Diagnosis(
            id=signature.id,
            title=signature.title,
            severity=candidate.severity,
            cause=signature.cause,
            fix=advice.fix_for(signature, context, protected or is_beyond_reach, clues, package),
            evidence=_evidence(candidate.hits[:3], page),
            handled=signature.handled and not (is_beyond_reach or clues & signature.instead.keys()),
            reasons=candidate.reasons,
            app=advice.app_argument(context),
            alternative_to=likeliest.get(candidate.hits[0].symptom),
            run_helps=any("{run}" in step for step in signature.fix),
        )
        for hit in candidate.hits:
            likeliest.setdefault(hit.symptom, signature.id)
