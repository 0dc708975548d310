"""The task that puts a policy to work in the probe's worker."""

from dataclasses import dataclass

from xcompat.policy.model import Policy
from xcompat.probing.supervisor import Reply, Task


@dataclass(frozen=True)
class Install(Task[Reply]):
    module = "xcompat.routing.in_worker"
    policy: Policy
