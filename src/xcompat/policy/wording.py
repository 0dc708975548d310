"""A policy in plain words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from xcompat.grouping import group_by
from xcompat.ops import DTYPES, OPS, route_words
from xcompat.policy.model import STOCK, Decision, Policy
from xcompat.probing.results import FAULTS, Descriptor, Result
from xcompat.text import capitalized, counted, listing, printable

_DESCRIPTOR_WORDS = {"crash": "aborts", "hang": "hangs", "unsupported": "is refused"}


def op_names(ops: Iterable[str]) -> str:
    """'conv1d', 'conv2d' and 'conv3d' become 'conv1d/2d/3d'."""
    names = []
    for same_kind in group_by(ops, lambda op: OPS[op].kind).values():
        first, *others = sorted(same_kind)
        stem, backward, part = first.partition("_backward")
        dimensions = (other.partition("_backward")[0][-2:] for other in others)
        names.append("/".join([stem, *dimensions]) + backward + part)
    return ", ".join(names)


def _destination(decision: Decision) -> str:
    warning = " That is much slower." * (decision.routes[0] == "cpu")
    return f"{route_words(decision.op, decision.routes[0])}.{warning}"


def _remedy(decision: Decision) -> str:
    if not decision.routes:
        return "No route works."
    if decision.routes == (STOCK,):
        return "It is left to torch."
    if not decision.avoid and decision.source == "probe":
        return "Large calls run in chunks."
    if decision.only and decision.source == "probe":
        return f"Those calls now use {route_words(decision.op, decision.routes[0])}."
    subject = "That call" if decision.only and decision.source == "learned" else "It"
    return f"{subject} now uses {_destination(decision)}"


def learned_remedy(decision: Decision) -> str:
    """Which calls a learned decision reaches, and where it sends them."""
    calls = "Calls of exactly these sizes" if decision.only else "All such calls"
    if exempt := decision.exempt:
        long = " or with a long side" * bool(exempt.sides)
        kinds = {
            f"on more than {exempt.elements:,} value{'s' * (exempt.elements > 1)}{long}": exempt.elements,
            "that are not contiguous": exempt.contiguous,
            "with a bias": exempt.without_bias,
        }
        calls = " ".join(["Calls", *(words for words, applies in kinds.items() if applies)])
    return f"{calls} now use {_destination(decision)}"


def _decision_lines(policy: Policy) -> list[str]:
    dtypes: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for each in policy.decisions:
        if each.source != "tuned":
            dtypes[each.device, each.op, each.reason, _remedy(each)].append(each.dtype)
    ops: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for (device, op, reason, remedy), listed in dtypes.items():
        where = f" on {device}" if len(policy.verified) > 1 else ""
        limits = "" if len(set(listed)) == len(DTYPES) else f" in {listing(list(dict.fromkeys(listed)))}"
        ops[OPS[op].words, limits + where, reason, remedy].append(op)
    return [
        f"{capitalized(words)} ({op_names(names)}){limits}: {reason}. {remedy}"
        for (words, limits, reason, remedy), names in ops.items()
    ]


def changes(policy: Policy) -> list[str]:
    """One line for each thing that differs from stock torch because of this machine."""
    lines = []
    for repair in policy.repairs:
        setup = repair.setup
        done = [f"{name}={value}" for name, value in {**setup.variables, **setup.flags}.items()]
        lines.append(f"Repair {repair.id} ({listing(done) or 'a library loaded early'}): {repair.reason}.")
    lines += _decision_lines(policy)
    lines += [f"Flag {flag.name} is {'on' if flag.value else 'off'}: {flag.reason}." for flag in policy.flags]
    return [printable(line) for line in (*lines, *policy.notices)]


def summary(policy: Policy) -> str:
    def count(number: int, thing: str, state: str = "") -> list[str]:
        return [counted(number, thing) + state] if number else []

    untuned = [each for each in policy.decisions if each.source != "tuned"]
    parts = [
        *count(len({each.op for each in untuned if each.routes not in ((), (STOCK,))}), "op", " rerouted"),
        *count(len({each.op for each in policy.stranded}), "op", " with no working route"),
        *count(len(policy.repairs), "repair", " made"),
    ] or ["nothing needs rerouting"]
    parts += count(len(policy.decisions) - len(untuned), "tuned choice")
    parts += count(len({guard.id for guard in policy.guards}), "guard", " on")
    return f"{policy.runtime}: {', '.join(parts)}."


def describe(policy: Policy) -> list[str]:
    choices = (each for each in policy.decisions if each.source == "tuned")
    tuned = [f"Tuned {each.op} in {each.dtype}: {each.reason}." for each in choices]
    guards = dict.fromkeys(f"Guard {guard.id}: {guard.reason}." for guard in policy.guards)
    later = ["The remaining ops and dtypes are tested when the app first uses them."] * bool(policy.open)
    return [summary(policy), *changes(policy), *map(printable, (*tuned, *guards)), *later]


def _failure_of(descriptor: Descriptor) -> str:
    name, happens = descriptor.name, _DESCRIPTOR_WORDS[descriptor.status]
    if descriptor.api == "miopen-solver":
        return f"MIOpen's solver for {name} {'is missing' if descriptor.status == 'unsupported' else happens}"
    if descriptor.api == "miopen-handle":
        return f"MIOpen's handle {happens}"
    name = name if descriptor.number is None else f"{descriptor.number}, {name},"
    return f"{'MIOpen' if descriptor.api == 'miopen' else 'cuDNN'}'s descriptor {name} {happens}"


def census_lines(census: Sequence[Descriptor], results: Sequence[Result]) -> list[str]:
    """The descriptors that explain a fault. A healthy library refuses some too."""
    faulty = {OPS[result.op].kind: OPS[result.op].words for result in results if result.status in FAULTS}
    lines = []
    for descriptor in census:
        needers = [faulty[kind] for kind in descriptor.needed_by if kind in faulty]
        if needers and descriptor.status in _DESCRIPTOR_WORDS:
            verb = "needs" if len(needers) == 1 else "need"
            lines.append(f"{_failure_of(descriptor)}; {listing(needers)} {verb} it.")
    return lines
