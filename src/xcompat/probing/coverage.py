"""Which subjects to test now, and sweeps that add them to what is known on all devices."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from xcompat.ops import DTYPES, OPS, builtin_routes
from xcompat.probing.results import Descriptor, Result, Subjects, Sweep
from xcompat.probing.sessions import Session
from xcompat.probing.sweep import DeviceSweep, Pair, copies_for

Listener = Callable[[Result, int, int], None]
"""Hears each verdict, with how many of how many are done."""


class Scope(NamedTuple):
    wanted: frozenset[Pair]
    thorough: frozenset[Pair] = frozenset()
    """Those of them whose substitutes are tested in any case."""


def pairs_of(subjects: Iterable[Sequence[str]]) -> frozenset[Pair]:
    return frozenset((subject[1], subject[2]) for subject in subjects)


def before_an_app(sweep: Sweep) -> Scope:
    """What the families say that configure() must wait for, and what could not be tested when an app needed it."""
    first = {(op.name, dtype) for op in OPS.values() for dtype in op.up_front} & pairs_of(sweep.open)
    unsure = [each for each in sweep.results if each.status == "inconclusive"]
    ours = (each for each in unsure if each.route not in builtin_routes(each.op, sweep.devices[0].runtime))
    return Scope(pairs_of(each.subject for each in unsure) | first, pairs_of(each.subject for each in ours))


def with_siblings(pairs: Collection[Pair], runtime: str) -> frozenset[Pair]:
    """With what the app needs next. An op with no library is cheap, and intercepted until all dtypes are known."""
    found = set()
    for op, dtype in pairs:
        company = [each.name for each in OPS.values() if each.company and each.company == OPS[op].company]
        for name in filter(None, (op, OPS[op].follows, *company)):
            found |= {
                (name, each) for each in (DTYPES if len(builtin_routes(name, runtime)) == 1 else [dtype])
            }
    return frozenset(found)


def _subjects(devices: Iterable[str | None], pairs: Collection[Pair]) -> Subjects:
    return tuple((device or "cpu", *pair) for device in devices for pair in sorted(pairs))


def as_it_stands(session: Session, sweep: Sweep) -> Sweep:
    """With every subject listed as open that lacks a verdict."""
    lacking = [
        subject
        for device in session.devices
        for subject in _subjects(
            [device.id], DeviceSweep(session.worker, device, session.ops, (), sweep.results).open_pairs()
        )
    ]
    return replace(sweep, devices=session.devices, open=tuple(dict.fromkeys((*sweep.open, *lacking))))


def extended(
    session: Session,
    before: Sweep,
    scope: Scope | None,
    census: Sequence[Descriptor] = (),
    heard: Listener | None = None,
    full: bool = False,
) -> Sweep:
    """Without a scope everything is tested, and nothing is left for later."""
    after = Sweep(session.devices, ())
    for device, twins in session.models():
        sweep = DeviceSweep(session.worker, device, session.ops, census, before.results, heard, full)
        found = sweep.run(*scope or ())
        copies = (copy for twin in twins for copy in copies_for(found, twin))
        after = replace(after, results=(*after.results, *found, *copies))
        if scope is not None:
            # An interrupted run may have left verdicts that were never retested or raced.
            unfinished = pairs_of(each for each in before.open if each[0] == device.id) - scope.wanted
            names, pending = [each.id for each in (device, *twins)], sweep.open_pairs() | unfinished
            spared = _subjects(names, sweep.spared_pairs() - pending)
            after = replace(after, open=after.open + _subjects(names, pending), spared=after.spared + spared)
    return after


def repeated(
    session: Session, before: Sweep, standing: tuple[Result, ...], heard: Listener | None = None
) -> Sweep:
    """The subjects that `before` had settled, as far as `standing` does not answer for them."""
    stale, pending = set(before.results) - set(standing), set(before.open)
    wanted = pairs_of(each.subject for each in stale if each.subject[:3] not in pending)
    known = Sweep(session.devices, standing, before.open if standing else ())
    after = extended(session, known, Scope(wanted, wanted if before.is_complete else frozenset()), (), heard)
    return replace(after, open=(), spared=()) if before.is_complete else after
