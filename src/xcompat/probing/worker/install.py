"""Install a policy in the worker, as configure() would in the app. Cases enter below the lanes."""

from __future__ import annotations

from xcompat.policy.tasks import Install
from xcompat.probing.supervisor import Reply
from xcompat.routing.install import Installation

_installed: list[Installation] = []


def run(task: Install) -> Reply:
    while _installed:
        _installed.pop().undo()
    _installed.append(Installation(task.policy, light=False))
    return Reply()
