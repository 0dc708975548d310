"""`xcompat learned`."""

from typing import Annotated, Optional

import typer

from xcompat.cli.console import JsonOption, print_json
from xcompat.errors import UsageError
from xcompat.records import to_json
from xcompat.text import printable


def learned(
    forget: Annotated[Optional[str], typer.Option(metavar="ID", help="Forget one route.")] = None,
    forget_all: Annotated[bool, typer.Option("--forget-all", help="Forget every route.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the routes that were learned from crashes and checks, or forget them."""
    from xcompat.learning import replay
    from xcompat.ops import route_words

    if forget is not None and forget_all:
        raise UsageError("Give --forget ID or --forget-all, not both.")
    forgotten = replay.forget(forget) if forget is not None or forget_all else None
    rules = replay.learned_rules()
    if as_json:
        print_json({"rules": to_json(rules), "forgotten": [rule.id for rule in forgotten or ()]})
    elif forgotten:
        for rule in forgotten:
            print(printable(f"Forgot {rule.id}: {rule.call.describe()}"))
    elif rules:
        for rule in rules:
            remedy = route_words(rule.call.op, rule.decision.routes[0])
            print(printable(f"{rule.id}  {rule.call.describe()}"))
            print(printable(f"          Uses {remedy}, because {rule.decision.reason}."))
        print("Each applies only with the Python, torch, driver and variables that it was learned on.")
    else:
        print("No route has been learned from a crash or a check.")
