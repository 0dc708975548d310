"""The provider list to give onnxruntime."""

from __future__ import annotations

from xcompat.policy.model import Policy
from xcompat.probing.results import Report


def with_providers(policy: Policy, report: Report) -> Policy:
    return policy
