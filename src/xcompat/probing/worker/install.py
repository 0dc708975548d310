"""Install a policy in the worker, as configure() would in the app. Cases enter below the lanes."""

from __future__ import annotations

from xcompat.policy.model import Policy
from xcompat.process.channel import Message
from xcompat.records import from_json
from xcompat.routing.install import Installation

_installed: list[Installation] = []


def run(policy: Message) -> Message:
    while _installed:
        _installed.pop().undo()
    _installed.append(Installation(from_json(Policy, policy), light=False))
    return {"status": "ok"}
