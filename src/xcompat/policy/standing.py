"""Two questions about a policy: is the user protected, and does this one route work?"""

from xcompat.errors import UsageError
from xcompat.ops import LIBRARY_ROUTES, OPS, routes_of
from xcompat.policy.model import Policy, Standing
from xcompat.policy.settings import DTYPE_NAMES
from xcompat.probing.results import FAULTS, Report
from xcompat.text import listing, printable

PARTLY = "You are only partly protected."


def standing(report: Report | None, policy: Policy) -> Standing:
    """The user is called protected only where no call can reach a fault that is known."""
    sweep = (policy.repairs and report and report.repaired) or None
    devices = sweep.devices if sweep else report.environment.devices if report else ()
    results = sweep.results if sweep else report.results if report else ()
    card = printable(listing(list(dict.fromkeys(d.name for d in devices if d.id in policy.verified))))
    if not policy.verified or (results and all(each.status != "ok" for each in results)):
        return Standing.unprotected("xcompat's tests could not run on this machine.")
    if policy.stranded:
        broken = listing(list(dict.fromkeys(OPS[each.op].words for each in policy.stranded)))
        return Standing("bad", PARTLY, f"xcompat found no way around a fault in {broken}.", card)
    if policy.allows_a_fault:
        return Standing("bad", PARTLY, "Your settings allow a kernel that was seen to fail.", card)
    if policy.runtime == "cpu" and any(each.runtime != "cpu" for each in devices):
        slow = "The app runs on the processor, which is far slower."
        return Standing("doubtful", "Your graphics card is not in use.", slow, card)
    if any(each.status == "inconclusive" for each in results):
        again = "Some tests gave no answer, and will run again at the next start."
        return Standing("doubtful", PARTLY, again, card)
    learned = any(each.source == "learned" for each in policy.decisions)
    if policy.repairs or learned or any(each.status in FAULTS for each in results):
        return Standing("good", "You are protected.", "xcompat avoids the faults that it found.", card)
    return Standing("good", "You are protected.", "xcompat's tests have found no fault.", card)


def _one_of(kind: str, given: object, known: list[str]) -> str:
    if given not in known:
        raise UsageError(f"{given!r} is not {kind}. Use one of: {', '.join(known)}.")
    return str(given)


def works(
    report: Report | None, policy: Policy, op: str, route: str, dtype: object, device: str | None
) -> bool | None:
    """False if the route failed or is absent on a device that is meant, None if one has not been tested."""
    _one_of("an op", op, list(OPS))
    routes = dict.fromkeys(each.name for runtime in LIBRARY_ROUTES for each in routes_of(op, runtime))
    _one_of(f"a route of {op}", route, list(routes))
    name = str(dtype).removeprefix("torch.")
    if type(dtype).__module__ != "torch":
        name = DTYPE_NAMES[_one_of("a dtype", name, list(DTYPE_NAMES))]
    meant = [each for each in policy.verified if device in (None, each, each.partition(":")[0])]
    if report is None or not meant:
        return None
    results = report.final_results if policy.repairs else report.results
    statuses = {each.device: each.status for each in results if each.subject[1:] == (op, name, route)}
    found = {statuses.get(each, "inconclusive") for each in meant}
    failed_in_an_app = any(
        (each.source, each.op, each.dtype) == ("learned", op, name) and route in each.avoid
        for each in policy.decisions
        if each.device in meant
    )
    absent = route not in (each.name for each in routes_of(op, policy.runtime))
    if failed_in_an_app or absent or found - {"ok", "inconclusive"}:
        return False
    return True if found == {"ok"} else None
