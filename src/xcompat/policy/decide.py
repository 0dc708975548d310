"""From a report to a policy: the least change that works."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from xcompat.detection.model import Device
from xcompat.errors import UsageError
from xcompat.grouping import group_by
from xcompat.ops import OPS, QUIRKS, builtin_routes, plain_routes, route_words, routes_of
from xcompat.ops.family import RouteSpec
from xcompat.policy.advice import advice_on
from xcompat.policy.model import STOCK, ActiveGuard, Decision, Flag, Policy, Repair
from xcompat.policy.onnx import with_providers
from xcompat.policy.quirks import concerns, is_expected
from xcompat.policy.settings import Settings
from xcompat.probing.devices import in_use
from xcompat.probing.results import BROKEN, FAULTS, STATUS_WORDS, Report, Result, Subjects
from xcompat.text import listing

Subject = tuple[str, str, str]
"""device, op, dtype"""
ResultsBySubject = Mapping[Subject, list[Result]]
_UNUSABLE = BROKEN | {"unsupported"}


def decide(
    report: Report,
    settings: Settings | None = None,
    stored: Sequence[Decision] = (),
    too_late: Collection[str] = (),
) -> Policy:
    """`stored` are learned and tuned decisions. `too_late` names repairs that this process can no longer make."""
    if not isinstance(report, Report):
        raise UsageError(
            f"decide() takes the Report that xcompat.probe() returns, not {type(report).__name__}. "
            "For a saved probe, use xcompat.records.from_json(xcompat.probing.results.Report, parsed_json)."
        )
    if not isinstance(settings, Settings | None):
        raise UsageError(
            f"`settings` must come from xcompat.policy.settings.load(), and not be {type(settings).__name__}."
        )
    settings = settings or Settings()
    kept = [trial for trial in report.trials if trial.kept]
    repaired = report.repaired is not None and all(
        settings.repairs.get(trial.id, True) and trial.id not in too_late for trial in kept
    )
    sweep, devices = report.found, report.environment.devices
    if repaired and report.repaired is not None:
        sweep, devices = report.repaired, report.repaired.devices
    found = sweep.results
    untested: dict[Subject, list[Result]] = {(device, op, dtype): [] for device, op, dtype in sweep.open}
    settled = (result for result in found if result.subject[:3] not in untested)
    results = group_by(settled, lambda result: (result.device, result.op, result.dtype))
    names = dict.fromkeys(subject[0] for subject in (*results, *untested))
    probed = [device for device in devices if device.id in names]
    runtime = probed[0].runtime if probed else report.environment.runtime

    verified: dict[str, dict[str, tuple[str, ...]]] = {name: {} for name in names}
    for (device, op, dtype), listed in results.items():
        verified[device][f"{op} {dtype}"] = _usable(listed)
    if repaired != bool(kept):  # These were seen with the repairs in place.
        report = replace(report, checks=(), witnesses=())
    failed = {check.subject[:3]: check for check in report.checks if check.status in BROKEN}
    overrides = _overrides(settings, results | untested, runtime)
    mended = {
        (each.device, each.op, each.dtype) for each in stored if each.source == "learned" and not each.only
    }
    decisions = [
        decision
        for subject, listed in results.items()
        if subject not in overrides
        for decision in _decisions(subject, listed, runtime, failed.get(subject))
        if decision.routes or subject not in mended
    ]
    decisions += (
        decision
        for subject, setting in overrides.items()
        for decision in _behind(setting, results.get(subject, []))
    )
    cards = [device for device in devices if device.id is not None and device.runtime == runtime]
    whole_machine = all(device in probed for device in in_use(cards, report.environment.devices))
    remedies = _flags(found, untested, overrides.values(), runtime) if whole_machine else ()
    flags = {flag.name: flag for flag in remedies}
    if runtime == "cpu" and any(device.runtime != "cpu" for device in devices):
        shared = {route.flag for op in OPS for route in routes_of(op, "cuda")}
        flags = {name: flag for name, flag in flags.items() if name not in shared}  # They bind the GPU too.
    flags |= {name: Flag(name, bool(value), "your settings say so") for name, value in settings.flags.items()}
    objections = _against_the_evidence(overrides, results | untested, runtime, settings.file)
    policy = Policy(
        runtime,
        (*decisions, *overrides.values(), *(each for each in stored if each.device in verified)),
        tuple(flag for flag in flags.values() if settings.flags.get(flag.name, True) is not None),
        tuple(Repair(trial.id, trial.setup, trial.reason) for trial in kept if repaired),
        tuple(guard for device in probed for guard in _guards(report, device, settings)),
        (*advice_on(report, found, settings, runtime, too_late), *objections),
        verified,
        settings.options.get("keep_library_on", False),
        settings_file=settings.file,
        allows_a_fault=bool(objections),
        open=_by_device(sweep.open),
        spared=_by_device(sweep.spared),
    )
    return with_providers(policy, report)


def _by_device(subjects: Subjects) -> dict[str, tuple[str, ...]]:
    devices = dict.fromkeys(subject[0] for subject in subjects)
    return {
        name: tuple(f"{op} {dtype}" for device, op, dtype in subjects if device == name) for name in devices
    }


def _usable(results: list[Result]) -> tuple[str, ...]:
    """A slow route is still better than none. One that fails for a trait has a decision that bans those calls."""
    right = (result.route for result in results if result.status == "ok" or result.only)
    return (*right, *(result.route for result in results if result.status == "slow"))


def _decisions(
    subject: Subject, results: list[Result], runtime: str, failed_check: Result | None
) -> Iterator[Decision]:
    """That for all calls, if any, then one for each trait that a fault keeps to."""
    if general := _decision(subject, results, runtime, failed_check):
        yield general
    if not failed_check:
        yield from _for_traits(subject, results)


def _for_traits(subject: Subject, results: list[Result]) -> Iterator[Decision]:
    for trait in dict.fromkeys(trait for result in results for trait in result.only):
        faults = [each for each in results if trait in each.only]
        reasons = [f"{route_words(subject[1], each.route)} {STATUS_WORDS[each.status]}" for each in faults]
        routes = _usable([each for each in results if each not in faults])
        avoid = tuple(each.route for each in faults)
        yield Decision(*subject, avoid, routes, f"for {trait}, {listing(reasons)}", only=trait)


def _behind(setting: Decision, results: list[Result]) -> Iterator[Decision]:
    """The routes behind the user's are still kept from the kinds of call that they get wrong."""
    chosen = setting.routes[0]
    if chosen == STOCK:
        return
    others = [each for each in results if each.route != chosen]
    for decision in _for_traits((setting.device, setting.op, setting.dtype), others):
        yield replace(decision, routes=(chosen, *decision.routes))


def _decision(
    subject: Subject, results: list[Result], runtime: str, failed_check: Result | None
) -> Decision | None:
    op = subject[1]
    builtin = builtin_routes(op, runtime)
    own = (each for each in results if each.route in builtin and not each.only)
    faults = [each for each in own if each.status in FAULTS or each.is_stalled]
    avoid, routes = tuple(fault.route for fault in faults), _usable(results)
    reasons = [f"{route_words(op, fault.route)} {STATUS_WORDS[fault.status]}" for fault in faults]
    if failed_check is not None:
        reasons.append(f"the call {STATUS_WORDS[failed_check.status]} even with its routes in place")
        return Decision(*subject, avoid, (), listing(reasons))
    if not routes and any(each.status == "inconclusive" for each in results):
        return None
    if faults:
        return Decision(*subject, avoid, routes, listing(reasons))
    working = [each for each in routes_of(op, runtime) if each.builtin and each.name in routes]
    is_sure = all(each.status != "inconclusive" for each in results)
    if runtime != "cpu" and is_sure and working and working[0].drawback:
        return Decision(*subject, (), routes, working[0].drawback)
    return None


def _led_by(chosen: RouteSpec, results: list[Result]) -> tuple[str, ...]:
    failing = {each.route for each in results if each.status in _UNUSABLE}
    rebuilt = [chosen.rebuilt_as] if chosen.rebuilt_as and chosen.rebuilt_as not in failing else []
    return tuple(dict.fromkeys((chosen.name, *rebuilt, *_usable(results))))


def _overrides(settings: Settings, results: ResultsBySubject, runtime: str) -> dict[Subject, Decision]:
    overrides = {}
    for setting in settings.routes:
        chosen = setting.route_on(runtime)
        for subject, listed in results.items():
            if not setting.covers(*subject):
                continue
            op = subject[1]
            if chosen == STOCK:
                overrides[subject] = Decision(*subject, (), (STOCK,), "your settings say so", "user")
            elif spec := next((each for each in routes_of(op, runtime) if each.name == chosen), None):
                avoid = tuple(name for name in builtin_routes(op, runtime) if name != chosen)
                routes = _led_by(spec, listed)
                overrides[subject] = Decision(*subject, avoid, routes, "your settings say so", "user")
    return overrides


def _flags(
    results: Sequence[Result], untested: Collection[Subject], overrides: Collection[Decision], runtime: str
) -> Iterator[Flag]:
    """A flag is exactly the remedy where nothing that it governs works, unless it sends calls to a liar."""
    governed: dict[str, list[Result]] = defaultdict(list)
    fallbacks = {op: builtin_routes(op, runtime)[-1] for op in OPS}
    for result in results:
        flag = next((each.flag for each in routes_of(result.op, runtime) if each.name == result.route), None)
        if flag and result.route != fallbacks[result.op]:
            governed[flag].append(result)
    lying = {each.op for each in results if each.status == "wrong" and each.route == fallbacks[each.op]}
    known = {each.subject for each in results}
    unknown = {
        route.flag
        for device, op, dtype in untested
        for route in routes_of(op, runtime)
        # A backward pass that follows a broken forward one is broken too.
        if (device, op, dtype, route.name) not in known and not OPS[op].follows
    }
    for name, listed in governed.items():
        if name in unknown or any(each.only for each in listed):
            continue
        statuses, ops, route = {each.status for each in listed}, {each.op for each in listed}, listed[0].route
        wanted = any(each.routes[0] in (route, STOCK) and each.op in ops for each in overrides)
        if statuses & BROKEN and statuses <= _UNUSABLE and not wanted and not ops & lying:
            yield Flag(name, False, f"nothing works on {route_words(listed[0].op, route)}")


def _guards(report: Report, device: Device, settings: Settings) -> Iterator[ActiveGuard]:
    version = report.environment.torch.version if report.environment.torch else "2.1"
    witnessed = {each.quirk: each.status for each in report.witnesses if each.device == device.id}
    for quirk in QUIRKS:
        seen = witnessed.get(quirk.id)
        if quirk.id in settings.guards:
            active, reason = settings.guards[quirk.id], "your settings say so"
        elif seen == "ok" or seen in BROKEN:
            active, reason = seen != "ok", f"{quirk.problem} (seen here)"
        else:
            active, reason = concerns(quirk, device) and is_expected(quirk, version), quirk.problem
        if active:
            yield ActiveGuard(quirk.id, device.id or "cpu", quirk.routes, reason)


def objection(decision: Decision, statuses: Mapping[str, str], runtime: str, file: str) -> str | None:
    """What to tell a user whose `decision` leads to a route that `statuses` shows to be broken."""
    op, chosen = decision.op, decision.routes[0]
    reached = builtin_routes(op, runtime) if chosen == STOCK else [chosen]
    route = next((name for name in reached if statuses.get(name) in BROKEN), None)
    if route is None:
        return None
    name, words = route_words(op, route), OPS[op].words
    choice = f"choose {name} for {words}"
    if chosen == STOCK:
        choice = f"leave {words} to torch, so it may use {name}"
    remedy = f"Remove that route from {file or 'them'}"
    return f"Your settings {choice}, which {STATUS_WORDS[statuses[route]]} here. {remedy}."


def _against_the_evidence(
    overrides: dict[Subject, Decision], results: ResultsBySubject, runtime: str, file: str
) -> list[str]:
    """The user's choice wins, but not in silence."""
    lines = (
        objection(decision, {each.route: each.status for each in results[subject]}, runtime, file)
        for subject, decision in overrides.items()
    )
    return list(dict.fromkeys(filter(None, lines)))


def cautious(policy: Policy, put_off: Collection[Subject]) -> Policy:
    """With those of `put_off` that are still open on the route that leans least on a vendor's library."""
    decided = {(each.device, each.op, each.dtype) for each in policy.decisions if not each.only}
    decisions = []
    for device, op, dtype in sorted(set(put_off) - decided):
        avoid = tuple(builtin_routes(op, policy.runtime)[:-1])
        if avoid and f"{op} {dtype}" in policy.open.get(device, ()):
            routes = tuple(route for route in plain_routes(op, policy.runtime) if route not in avoid)
            decisions.append(Decision(device, op, dtype, avoid, routes, "it could not be tested yet"))
    return replace(policy, decisions=(*policy.decisions, *decisions))


def with_advice(policy: Policy, advice: Sequence[str]) -> Policy:
    return replace(policy, advice=tuple(dict.fromkeys((*advice, *policy.advice))))
