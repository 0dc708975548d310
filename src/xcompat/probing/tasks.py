"""The tasks that the workers take, their replies, and a supervisor set up for the torch worker."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from xcompat.calls import Call, Exempt
from xcompat.detection.loaded import app_loaded_libraries
from xcompat.detection.model import Device, TorchView
from xcompat.probing.results import Measure
from xcompat.probing.setups import Setup
from xcompat.probing.supervisor import Reply, Supervisor, Task
from xcompat.variables import Origin

AS_THE_APP = "policy"
"""The route that enters torch from the top, through whatever is installed."""


@dataclass(frozen=True)
class Description(Reply):
    view: TorchView | None = None
    packages: tuple[str, ...] = ()
    """Those that bring ops and are installed."""


@dataclass(frozen=True)
class Describe(Task[Description]):
    module = "xcompat.probing.worker.describe"
    with_gpus: bool


@dataclass(frozen=True)
class Start(Task[Reply]):
    module = "xcompat.probing.worker.start"
    device: str
    flags: dict[str, bool]
    threads: int | None


@dataclass(frozen=True)
class CaseReply(Reply):
    taken: str | None = None
    """The route that torch takes by itself."""
    error: float = 0.0
    first_seconds: float = 0.0
    seconds: float = 0.0
    is_blank: bool = False
    """The right result of an app's call was all zeros."""


@dataclass(frozen=True)
class Case(Task[CaseReply]):
    module = "xcompat.probing.worker.case"
    call: Call
    route: str
    within: str | None = None
    """The only backend that the flags allow."""
    runs: int = 2
    from_app: bool = False
    """It may be of any size and op, and is judged as `check` judges it."""
    exempt: Exempt | None = None


@dataclass(frozen=True)
class Variants(Reply):
    plain: Call | None = None
    """Without gradients."""
    ops: tuple[str, ...] = ()
    """Its names without and with gradients."""
    smaller: tuple[Call, ...] = ()
    """Each about half of the one before."""
    narrow: tuple[Call, ...] = ()
    """For each axis of the first operand, the smallest call that keeps its length."""


@dataclass(frozen=True)
class Vary(Task[Variants]):
    module = "xcompat.probing.worker.variants"
    call: Call


@dataclass(frozen=True)
class PackageCase(Task[Reply]):
    module = "xcompat.probing.worker.package_case"
    package: str
    call: Call


@dataclass(frozen=True)
class Timing:
    """The readings of one route in a race."""

    steady: tuple[float, ...] = ()
    peak: int = 0
    host: tuple[float, ...] = ()
    """The part of each call in which Python cannot queue further work."""
    new_shape: tuple[float, ...] = ()
    agrees: bool = True
    """Whether its values match those of the route in use."""
    has_lane: bool = False
    """Whether it was timed as an app runs it, with nothing for the router to add."""

    def readings(self, measure: Measure) -> tuple[float, ...]:
        return {"steady": self.steady, "new_shape": self.new_shape, "peak": (self.peak,)}[measure] or (0,)

    def costs(self, novelty: float) -> list[float]:
        """The seconds of an average call, once for each reading."""
        planning = max(min(self.new_shape, default=0) - statistics.median(self.steady), 0)
        return sorted(seconds + novelty * planning for seconds in self.steady)


@dataclass(frozen=True)
class RaceReply(Reply):
    taken: str | None = None
    current: str | None = None
    """The route that the router takes without tuning."""
    times: dict[str, Timing] = field(default_factory=dict)


@dataclass(frozen=True)
class Race(Task[RaceReply]):
    """The route that torch takes always runs, unless it is in `avoid`."""

    module = "xcompat.probing.worker.race"
    call: Call
    routes: tuple[str, ...]
    rounds: int
    new_shapes: int = 0
    burst: float = 0.0
    """The seconds to queue for each reading."""
    avoid: tuple[str, ...] = ()
    shapes_skipped: int = 0


@dataclass(frozen=True)
class Providers(Reply):
    version: str | None = None
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class ListProviders(Task[Providers]):
    module = "xcompat.probing.worker.onnx_providers"


@dataclass(frozen=True)
class OnnxReply(Reply):
    on_cpu: bool = False
    fallback: Literal["session", "run"] | None = None


@dataclass(frozen=True)
class OnnxCase(Task[OnnxReply]):
    module = "xcompat.probing.worker.onnx_case"
    call: Call
    provider: str
    options: dict[str, str]
    scratch: str


@dataclass(frozen=True)
class CreateDescriptor(Task[Reply]):
    module = "xcompat.probing.worker.census"
    path: str
    function: str
    number: int | None


@dataclass(frozen=True)
class CountSolvers(Task[Reply]):
    module = "xcompat.probing.worker.miopen"
    path: str
    direction: Literal["Forward", "BackwardData"]
    transposed: bool = False


class TorchWorker(Supervisor):
    def __init__(
        self,
        setup: Setup,
        timeout: float,
        on_compiling: Callable[[float], None] | None = None,
        threads: int | None = 1,
        origin: Origin | None = None,
    ) -> None:
        """One thread by default: small cases gain nothing from more, and a forked thread pool can hang."""
        variables = {"ZLUDA_COMGR_LOG_LEVEL": "1"} | setup.variables  # ZLUDA then says when it compiles.
        preload = (*app_loaded_libraries(), *setup.preload)
        super().__init__("xcompat.probing.worker.server", timeout, variables, preload, on_compiling, origin)
        self._flags, self._threads = setup.flags, threads

    def use(self, device: Device, then: Sequence[Task[Reply]] = ()) -> None:
        self.opening = (Start(device.id or "cpu", self._flags, self._threads), *then)
        self.compiles = device.runtime in ("rocm", "zluda")
