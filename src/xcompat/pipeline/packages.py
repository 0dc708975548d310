"""An app's attention package is tested in a child when it is first called. If it fails, torch takes its calls."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from xcompat.detection.model import Device, Runtime
from xcompat.errors import XcompatError, warn
from xcompat.ops import DTYPES, private
from xcompat.ops.attention.cases import attention_call
from xcompat.ops.attention.packages import PACKAGES
from xcompat.ops.operation import dtype_name
from xcompat.probing.results import BROKEN, STATUS_WORDS
from xcompat.probing.setups import Setup
from xcompat.probing.supervisor import START_SECONDS
from xcompat.probing.tasks import PackageCase, TorchWorker
from xcompat.store import cache, reports
from xcompat.text import say

_FOLDER = "packages"
_LENGTH = 300
"""Several of any package's blocks, and a part of one."""


class _Verdicts:
    """On one package, for each device, dtype and head size: kernels differ by all three."""

    def __init__(self, name: str, runtime: Runtime) -> None:
        self._name, self._runtime = name, runtime
        self._faults: dict[tuple[str, str, int], str] = {}
        self._lock = threading.Lock()

    def fault(self, device: str, dtype: str, head: int) -> str:
        """Empty if there is none, or if the test gave no verdict."""
        subject = device, dtype, head
        with self._lock:
            if subject not in self._faults:
                is_covered = (
                    device.startswith("cpu" if self._runtime == "cpu" else "cuda") and dtype in DTYPES
                )
                fault = self._faults[subject] = self._stored_or_tested(*subject) if is_covered else ""
                if fault:
                    kind = f"{dtype} calls with head size {head}"
                    say(f"{PACKAGES[self._name].words} {fault}, so its {kind} now use torch's attention.")
            return self._faults[subject]

    def _stored_or_tested(self, device: str, dtype: str, head: int) -> str:
        file = str(sys.modules[self._name].__file__)
        facts = repr((file, os.path.getmtime(file), device, dtype, head)).encode(errors="replace")
        name = f"{reports.stack_key()}-{hashlib.sha256(facts).hexdigest()[:16]}.json"
        if isinstance(stored := cache.load(_FOLDER, name), str):
            return stored
        call = replace(attention_call(dtype, (2, 2, _LENGTH, head)), device=device)
        try:
            with TorchWorker(Setup(), START_SECONDS) as worker:
                worker.use(Device("", self._runtime, device))
                reply = worker.run(PackageCase(self._name, call))
        except XcompatError as error:
            warn(f"xcompat could not test {PACKAGES[self._name].words}: {error}")
            return ""
        if reply.at_start or reply.status == "inconclusive":
            return ""
        fault = (
            f"{STATUS_WORDS[reply.status]} here ({reply.detail.rstrip('.:')})"
            if reply.status in BROKEN
            else ""
        )
        cache.store(_FOLDER, name, fault, reports.KEPT_FILES)
        return fault


_in_force: dict[str, _Verdicts] = {}
"""A stand-in outlives undo() wherever an app has imported it by name, and then serves the next policy."""


@private.constant_to_compiler
def _is_broken(name: str, device: str, dtype: str, head: int) -> bool:
    verdicts = _in_force.get(name)
    return verdicts is not None and bool(verdicts.fault(device, dtype, head))


def protect(name: str, runtime: str) -> Callable[[], None]:
    """Stand in for the attention function of this imported module. Returns what undoes that."""
    package, module = PACKAGES[name], sys.modules[name]
    original = getattr(module, package.function, None)
    if original is None:  # The app's own import of it fails, and says why.
        return lambda: None

    @functools.wraps(original)
    def attention(*args: Any, **kwargs: Any) -> Any:
        query: Any = args[0] if args else kwargs.get("q", kwargs.get("query"))
        if hasattr(query, "device") and _is_broken(
            name, str(query.device), dtype_name(query.dtype), query.shape[-1]
        ):
            output = package.on_torch(*args, **kwargs)
            if output is not None:
                return output
            warn(f"torch's attention lacks an option of this call, so it stays on {package.words}.")
        return original(*args, **kwargs)

    def undo() -> None:
        _in_force.pop(name, None)
        if getattr(module, package.function) is attention:
            setattr(module, package.function, original)

    _in_force[name] = _Verdicts(name, cast(Runtime, runtime))
    setattr(module, package.function, attention)
    return undo
