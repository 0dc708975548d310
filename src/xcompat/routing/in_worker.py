"""Install a policy in the worker, as configure() would in the app."""

from xcompat.policy.tasks import Install
from xcompat.probing.supervisor import Reply
from xcompat.routing.install import Installation

_installed: list[Installation] = []


def run(task: Install) -> Reply:
    while _installed:
        _installed.pop().undo()
    _installed.append(Installation(task.policy))
    return Reply()
