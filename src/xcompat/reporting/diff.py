"""What an upgrade broke or mended."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from xcompat.grouping import group_by
from xcompat.ops import OPS, QUIRKS, routes_of
from xcompat.pipeline.assessment import Assessment
from xcompat.policy.onnx import provider_words
from xcompat.policy.wording import op_names
from xcompat.probing.results import BROKEN, FAULTS, Report
from xcompat.records import to_json
from xcompat.reporting.blocks import Block, Heading, Table, Words, plain_table, section
from xcompat.reporting.matrix import device_of, is_torchs_own, status_words
from xcompat.reporting.stack import stack_facts

Kind = Literal["broke", "mended", "other"]
_ABSENT, _EVERY_OP = "absent", "every op"


class Subject(NamedTuple):
    device: str
    op: str
    dtype: str = ""
    route: str = ""


@dataclass(frozen=True)
class Change:
    device: str
    op: str
    dtype: str
    route: str
    old: str
    new: str
    detail: str = ""


@dataclass(frozen=True)
class StackChange:
    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Diff:
    stack: tuple[StackChange, ...]
    broke: tuple[Change, ...]
    mended: tuple[Change, ...]
    other: tuple[Change, ...]
    """Neither better nor worse, or not known to be."""

    def to_json(self) -> dict[str, Any]:
        return {"regression": bool(self.broke), **to_json(self)}


def _verdicts(found: Assessment) -> dict[Subject, tuple[str, str]]:
    """The status and detail of all that a probe judges."""
    report = found.report
    verdicts: dict[Subject, tuple[str, str]] = {
        Subject(*each.subject): (each.status, each.detail)
        for each in report.results
        # Our own routes become unavailable because another broke, which is listed itself.
        if each.status != "unsupported" or is_torchs_own(each, device_of(report, each.device).runtime)
    }
    verdicts |= {Subject(each.device, each.quirk): (each.status, each.detail) for each in report.witnesses}
    if (onnx := report.onnxruntime) is not None:
        imported = "error" if onnx.failure else "ok"
        verdicts[Subject("", "onnxruntime", route="import")] = imported, onnx.failure
        for attempt in reversed(onnx.attempts):  # The first attempt has the default options.
            subject = Subject("", "onnxruntime", route=provider_words(attempt.provider))
            verdicts[subject] = attempt.status, attempt.detail
    return verdicts


def _kind(old: str, new: str, was_looked_for: bool) -> Kind:
    if "inconclusive" in (old, new) or new == _ABSENT or (old == _ABSENT and not was_looked_for):
        return "other"
    if (old == "ok") or (new in FAULTS and old not in FAULTS) or (old == "slow" and new in BROKEN):
        return "broke"
    return "mended" if new == "ok" and old in FAULTS else "other"


def _reach(subject: Subject, report: Report) -> set[tuple[str, str]]:
    """The working kernels that a verdict was, or would have been, reached through."""
    results = (each for each in report.results if each.device == subject.device)
    working = {(each.op, each.route) for each in results if each.status == "ok"}
    if subject.op in OPS:
        forward = OPS[subject.op].follows
        return working & {(forward, subject.route)} if forward else set()
    quirks = (each for each in QUIRKS if each.id == subject.op)
    return working & {
        (call.op, route) for each in quirks for call in each.witnesses() for route in each.routes
    }


def _is_a_side_effect(kind: Kind, change: Change, old: Report, new: Report) -> bool:
    """A mended kernel uncovers faults that nothing could reach before, and a broken one hides them."""
    subject = Subject(change.device, change.op, change.dtype, change.route)
    before, after = _reach(subject, old), _reach(subject, new)
    if change.op not in OPS:
        if kind == "broke" and change.new in FAULTS:
            return bool(after - before)
        return bool(before - after)
    if change.old not in ("unsupported", _ABSENT):
        return False
    routes = routes_of(change.op, device_of(new, change.device).runtime)
    return bool(after - before) or any(each.name == change.route and not each.builtin for each in routes)


def _devices(report: Report) -> set[str]:
    return {result.device for result in report.results}


def _lost_devices(old: Report, new: Report) -> Iterator[tuple[Kind, Change]]:
    """Losing the GPU is the worst that an upgrade can do, and it leaves no result to compare."""
    before, after = _devices(old), _devices(new)
    for device in sorted(before - after):
        kind: Kind = "other" if device == "cpu" and after else "broke"
        yield kind, Change(device, _EVERY_OP, "", "", "tested", _ABSENT, "the new probe did not run on it")
    for device in sorted(after - before):
        change = Change(device, _EVERY_OP, "", "", _ABSENT, "tested", "the old probe did not run on it")
        yield "other", change


def _changes(old: Assessment, new: Assessment) -> Iterator[tuple[Kind, Change]]:
    yield from _lost_devices(old.report, new.report)
    before, after = _verdicts(old), _verdicts(new)
    shared = {"", *(_devices(old.report) & _devices(new.report))}
    probed = {subject[:3] for subject in before if subject.op in OPS and old.report.finished}
    for subject in before | after:
        (was, _), (now, detail) = (each.get(subject, (_ABSENT, "")) for each in (before, after))
        is_news = _ABSENT not in (was, now) or {was, now} & FAULTS or subject.op not in OPS
        if was != now and is_news and subject.device in shared:
            kind, change = _kind(was, now, subject[:3] in probed), Change(*subject, was, now, detail)
            yield "other" if _is_a_side_effect(kind, change, old.report, new.report) else kind, change
    stranded = {(each.device, each.op, each.dtype) for each in old.policy.stranded}
    for each in new.policy.stranded:
        verified = old.policy.verified.get(each.device, {}).get(f"{each.op} {each.dtype}")
        if verified and (each.device, each.op, each.dtype) not in stranded:
            yield "broke", Change(each.device, each.op, each.dtype, "any", "ok", "error", each.reason)


def compare(old: Assessment, new: Assessment) -> Diff:
    before, after = (
        stack_facts(each.report) | {f"Problem {it.id}": it.problem for it in each.report.environment.findings}
        for each in (old, new)
    )
    stack = tuple(
        StackChange(name, before.get(name), after.get(name))
        for name in before | after
        if before.get(name) != after.get(name)
    )
    changes: dict[Kind, list[Change]] = defaultdict(list)
    for kind, change in _changes(old, new):
        changes[kind].append(change)
    return Diff(stack, tuple(changes["broke"]), tuple(changes["mended"]), tuple(changes["other"]))


def _status(status: str) -> Words:
    if status in ("unsupported", "tested", _ABSENT):
        return Words(status.replace("unsupported", "not available"), "quiet")
    return status_words(status)


def _row(change: Change, *names: str) -> list[Words]:
    return [*map(Words, names), _status(change.old), _status(change.new), Words(change.detail)]


def _table(changes: Sequence[Change]) -> Table:
    """One row for all the dimensions and dtypes that changed alike."""
    by_op = group_by(changes, lambda each: (each.op, each.device, each.route, each.old, each.new))
    alike: dict[tuple[str, ...], list[Change]] = defaultdict(list)
    for (op, *rest), listed in by_op.items():
        dtypes = ", ".join(each.dtype for each in listed)
        alike[(OPS[op].kind if op in OPS else op, dtypes, *rest)].append(listed[0])
    rows = []
    for (kind, dtypes, device, route, *_), listed in alike.items():
        ops = op_names(each.op for each in listed) if listed[0].op in OPS else kind
        rows.append(_row(listed[0], device, ops, route, dtypes))
    return Table(["Device", "Op", "Route", "dtypes", "Before", "After", "Detail"], rows)


def _tables(changes: Sequence[Change]) -> tuple[Table, Table]:
    """Of kernels, and of the known faults that guards are for."""
    problems = {quirk.id: quirk.problem for quirk in QUIRKS}
    known = [each for each in changes if each.op not in OPS and each.op not in (_EVERY_OP, "onnxruntime")]
    rows = [_row(each, each.device, problems.get(each.op, ""), each.op) for each in known]
    kernels = _table([each for each in changes if each not in known])
    return kernels, Table(["Device", "Known fault", "Guard", "Before", "After", "Detail"], rows)


def diff_document(diff: Diff) -> list[Block]:
    if diff.broke:
        summary = Words("Regression: something broke.", "bad")
    else:
        summary = Words("No regression." if diff.stack or diff.mended or diff.other else "No change.", "good")
    stack = [(each.name, each.old or "-", each.new or "-") for each in diff.stack]
    return [
        Heading("xcompat: what changed", 1),
        summary,
        *section("Stack", plain_table(["Part", "Before", "After"], stack)),
        *section("Broke", *_tables(diff.broke)),
        *section("Mended", *_tables(diff.mended)),
        *section("Other changes", *_tables(diff.other)),
    ]
