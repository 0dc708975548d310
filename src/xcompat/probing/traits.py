"""Whether a fault keeps to some kinds of call, so that the others may stay on the route."""

from collections.abc import Iterator, Sequence

from xcompat.calls import Call
from xcompat.ops import family_of
from xcompat.probing.tasks import CaseReply


def _traits(call: Call) -> tuple[str, ...]:
    return family_of(call.op).traits(call)


def further_replies(
    calls: Sequence[Call], seen: Sequence[CaseReply], rest: Iterator[CaseReply]
) -> list[CaseReply]:
    """Go on past a failure, for as long as a trait may explain it and no worker has died."""
    replies = list(seen)
    while len(replies) < len(calls):
        last = replies[-1]
        is_unexplained = last.status not in ("ok", "unsupported") and not _traits(calls[len(replies) - 1])
        if is_unexplained or last.ended or last.context_lost or last.at_start:
            break
        replies.append(next(rest))
    return replies[len(seen) :]


def at_fault(calls: Sequence[Call], replies: Sequence[CaseReply]) -> tuple[str, ...]:
    """The traits that no right case has, if each of the other cases has one. A case without a reply failed."""
    statuses = [reply.status for reply in replies] + ["error"] * (len(calls) - len(replies))
    outcomes = list(zip(calls, statuses, strict=True))
    cleared = {trait for call, status in outcomes if status == "ok" for trait in _traits(call)}
    suspects = [
        set(_traits(call)) - cleared for call, status in outcomes if status not in ("ok", "unsupported")
    ]
    return tuple(sorted(set().union(*suspects))) if "ok" in statuses and all(suspects) else ()
