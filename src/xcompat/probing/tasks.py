"""The tasks that the torch worker takes, and a supervisor set up for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xcompat.calls import Call
from xcompat.detection.loaded import app_loaded_libraries
from xcompat.detection.model import Device
from xcompat.probing.setups import Setup
from xcompat.probing.supervisor import Supervisor, Task
from xcompat.records import to_json

AS_THE_APP = "policy"
"""The route that enters torch from the top, through whatever is installed."""


def task(name: str, **arguments: Any) -> Task:
    return Task(f"xcompat.probing.worker.{name}", to_json(arguments))


def case(call: Call, route: str, **options: Any) -> Task:
    return task("case", call=call, route=route, **options)


class TorchWorker(Supervisor):
    def __init__(
        self,
        setup: Setup,
        timeout: float,
        on_compiling: Callable[[float], None] | None = None,
        threads: int | None = 1,
    ) -> None:
        """One thread by default: small cases gain nothing from more, and a forked thread pool can hang."""
        variables = {"ZLUDA_COMGR_LOG_LEVEL": "1"} | setup.variables  # ZLUDA then says when it compiles.
        preload = (*app_loaded_libraries(), *setup.preload)
        super().__init__("xcompat.probing.worker.server", timeout, variables, preload, on_compiling)
        self._start = {"flags": setup.flags, "threads": threads}

    def describe(self, with_gpus: bool) -> Task:
        return task("describe", with_gpus=with_gpus)

    def use(self, device: Device, then: Sequence[Task] = ()) -> None:
        self.opening = (task("start", device=device.id, **self._start), *then)
        self.compiles = device.runtime in ("rocm", "zluda")
