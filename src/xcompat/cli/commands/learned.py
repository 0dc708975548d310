"""`xcompat learned`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from xcompat.cli.console import AppOption, JsonOption, print_json
from xcompat.errors import UsageError
from xcompat.grouping import group_by
from xcompat.records import to_json
from xcompat.text import capitalized, counted, listing, printable

if TYPE_CHECKING:
    from xcompat.store.routes import LearnedRule

_FORGET_ALL = "Forget every route, and all that checks have found."
_FORGET_FINDINGS = "Forget what checks have found, and keep the routes."


def _details(rule: "LearnedRule") -> Iterator[str]:
    from xcompat.policy.wording import learned_remedy

    yield f"{capitalized(rule.decision.reason.removesuffix(f' (learned route {rule.id})'))}."
    for remedy, decisions in group_by(rule.decisions, learned_remedy).items():
        yield f"In {listing(list(dict.fromkeys(each.dtype for each in decisions)))}: {remedy}"


def learned(
    forget: Annotated[Optional[str], typer.Option(metavar="ID", help="Forget one route.")] = None,
    forget_all: Annotated[bool, typer.Option("--forget-all", help=_FORGET_ALL)] = False,
    app: AppOption = None,
    as_json: JsonOption = False,
    forget_findings: Annotated[bool, typer.Option("--forget-findings", help=_FORGET_FINDINGS)] = False,
) -> None:
    """List the routes that were learned from crashes and checks, or forget them."""
    from xcompat.cli import hints
    from xcompat.launchers.app_option import interpreter_of
    from xcompat.learning import replay
    from xcompat.process.jobs import run_job
    from xcompat.store import aliases, routes

    if forget is not None and forget_all:
        raise UsageError("Give --forget ID or --forget-all, not both.")
    forgets = forget is not None or forget_all
    if (forgets or forget_findings) and app is not None:
        raise UsageError("A route or a finding is forgotten for every app. Leave out --app.")
    interpreter = interpreter_of(app)
    forgotten = replay.forget(forget) if forgets else []
    findings = routes.forget_findings() if forget_all or forget_findings else 0
    rules = routes.learned()
    here = run_job(interpreter, aliases.current_keys) if rules else []
    if as_json:
        listed = [to_json(rule) | {"current": rule.stack in here} for rule in rules]
        ids = [rule.id for rule in forgotten]
        print_json({"rules": listed, "forgotten": ids, "forgotten_findings": findings})
    elif forgotten or findings or forget_findings:
        for rule in forgotten:
            print(printable(f"Forgot {rule.id}: {rule.call.describe()}"))
        if findings or forget_findings:
            print(f"Forgot {counted(findings, 'finding')} of `xcompat check`.")
    elif rules:
        foreign = (
            "It was learned with another Python, torch, driver or GPU variables, and applies only there."
        )
        for rule in rules:
            print(printable(f"{rule.id}  {rule.call.describe()}"))
            for line in (*_details(rule), *[foreign] * (rule.stack not in here)):
                print(printable(f"          {line}"))
        if app is None and any(rule.stack not in here for rule in rules):
            print(hints.OWN_PYTHON)
    else:
        print("No route has been learned from a crash or a check.")
