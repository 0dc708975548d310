"""Keep PyTorch running, right and fast on a broken GPU stack.

Importing this package imports neither torch nor typer, and changes nothing.
"""

from __future__ import annotations

import importlib

TYPE_CHECKING = False  # Importing typing would cost more than the rest of this module.
if TYPE_CHECKING:
    from xcompat.checking.session import check
    from xcompat.detection import detect
    from xcompat.diagnosis import explain
    from xcompat.errors import XcompatError, XcompatWarning
    from xcompat.pipeline.configure import configure
    from xcompat.pipeline.probe import probe
    from xcompat.policy.decide import decide

__version__ = "0.1.0"
__all__ = ["XcompatError", "XcompatWarning", "check", "configure", "decide", "detect", "explain", "probe"]

_HOMES = {
    "XcompatError": "errors",
    "XcompatWarning": "errors",
    "check": "checking.session",
    "configure": "pipeline.configure",
    "decide": "policy.decide",
    "detect": "detection",
    "explain": "diagnosis",
    "probe": "pipeline.probe",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'xcompat' has no attribute {name!r}")
    return getattr(importlib.import_module(f"xcompat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
