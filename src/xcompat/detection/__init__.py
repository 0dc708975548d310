"""What this machine has, found without torch: `collect` gathers facts and `classify` judges them.

A warm `configure()` imports this package, so each function imports its own work.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from xcompat.detection.model import Environment, Facts, TorchView


def detect() -> Environment:
    """The devices, libraries and installation faults of this machine. Vendor code runs only in children."""
    return classify(collect())


def collect() -> Facts:
    from xcompat.detection.collecting import collect_facts

    return collect_facts()


def classify(facts: Facts, view: TorchView | None = None, *, torch_error: str | None = None) -> Environment:
    """Pure. `view` is what torch said in a worker, and `torch_error` is how importing it failed there."""
    from dataclasses import replace

    from xcompat.detection.classifying import classify_facts

    return classify_facts(replace(facts, torch_error=torch_error) if torch_error else facts, view)
