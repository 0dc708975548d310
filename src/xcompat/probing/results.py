"""What a probe found."""

import collections
import functools
from dataclasses import dataclass, replace
from typing import Literal

from xcompat.calls import Call
from xcompat.detection.model import Device, Environment
from xcompat.probing.setups import Setup

Status = Literal["ok", "unsupported", "error", "crash", "hang", "wrong", "slow", "inconclusive"]
BROKEN = frozenset({"error", "crash", "hang", "wrong"})
FAULTS = BROKEN | {"slow"}
STATUS_WORDS = {
    "ok": "works",
    "unsupported": "is not available",
    "error": "fails",
    "crash": "crashes",
    "hang": "hangs",
    "wrong": "gives wrong values",
    "slow": "is far too slow",
    "inconclusive": "could not be tested",
}


Subjects = tuple[tuple[str, ...], ...]
"""Each is a device, an op and a dtype."""
Measure = Literal["steady", "new_shape", "peak", "silence", "compiling"]


@dataclass(frozen=True)
class Reading:
    """The figure behind a verdict: bytes for 'peak', else seconds. The last two measures are waits."""

    measure: Measure
    value: float


@dataclass(frozen=True)
class Result:
    """The verdict on one route of one op in one dtype, over all of its cases."""

    op: str
    route: str
    dtype: str
    status: Status
    device: str = "cpu"
    case: str = ""
    """The case that showed the fault."""
    detail: str = ""
    stderr: str = ""
    inferred: bool = False
    """Not run, because a related result had already settled it."""
    seconds: float | None = None
    """The time of one call of the first case, once warm."""
    error: float | None = None
    """The largest difference from float64, relative to the largest right value."""
    reading: Reading | None = None
    only: tuple[str, ...] = ()
    """The traits of the calls that the fault strikes, if all other cases were right."""

    @property
    def is_broken(self) -> bool:
        """For all kinds of call."""
        return self.status in BROKEN and not self.only

    @property
    def is_stalled(self) -> bool:
        """Not a fault to store, but the app should not meet it either."""
        return self.reading is not None and self.reading.measure == "compiling"

    @property
    def subject(self) -> tuple[str, str, str, str]:
        return self.device, self.op, self.dtype, self.route


@dataclass(frozen=True)
class Descriptor:
    """Whether the loaded library can create one kind of descriptor, or MIOpen its handle or a solver."""

    api: Literal["cudnn-backend", "cudnn-legacy", "miopen", "miopen-handle", "miopen-solver"]
    name: str
    status: Status
    number: int | None = None
    needed_by: tuple[str, ...] = ()
    """Kinds of op."""
    detail: str = ""


@dataclass(frozen=True)
class Trial:
    id: str
    setup: Setup
    kept: bool
    reason: str
    aimed_at: tuple[str, ...] = ()
    """The faults that it was tried for. Only another one is a reason to try it again."""


@dataclass(frozen=True)
class Sweep:
    """The verdicts on all chosen devices, under one setup."""

    devices: tuple[Device, ...]
    results: tuple[Result, ...]
    open: Subjects = ()
    """Still to be tested. A result on one of them says nothing of its other routes."""
    spared: Subjects = ()
    """torch's own routes will do for them, so xcompat's were not tested."""

    @property
    def is_complete(self) -> bool:
        return not self.open and not self.spared


@dataclass(frozen=True)
class Witness:
    """The outcome of a call that is known to go wrong on some stacks."""

    quirk: str
    device: str
    status: Status
    detail: str = ""


@dataclass(frozen=True)
class ProviderResult:
    """The verdict on one provider of onnxruntime with one set of options. 'slow' is partly on the CPU."""

    provider: str
    options: dict[str, str]
    status: Status
    case: str = ""
    detail: str = ""
    stderr: str = ""
    fallback: Literal["session", "node", "run"] | None = None
    """Where onnxruntime silently took the CPU instead."""


@dataclass(frozen=True)
class OnnxRuntime:
    version: str | None = None
    attempts: tuple[ProviderResult, ...] = ()
    failure: str = ""
    """Why it cannot be imported."""


@dataclass(frozen=True)
class CheckFinding:
    """A call of the app's own that went wrong. It holds no values of any tensor."""

    kind: Literal["wrong", "error", "crash", "hang", "overflow", "bad input"]
    op: str
    module: str
    call: Call
    message: str
    error: float | None = None
    """Relative to the largest right value. None for NaN, and where there was no result."""
    mended: bool = False

    @property
    def blames_a_kernel(self) -> bool:
        return self.kind not in ("overflow", "bad input")

    @property
    def is_unmended_fault(self) -> bool:
        return self.blames_a_kernel and not self.mended


@dataclass(frozen=True, repr=False)
class Report:
    environment: Environment
    results: tuple[Result, ...]
    """On the stack as it was found."""
    census: tuple[Descriptor, ...] = ()
    trials: tuple[Trial, ...] = ()
    repaired: Sweep | None = None
    """With the kept trials applied."""
    witnesses: tuple[Witness, ...] = ()
    checks: tuple[Result, ...] = ()
    """The whole policy, installed in the worker; their route is 'policy'."""
    full: bool = False
    finished: bool = True
    seconds: float = 0.0
    onnxruntime: OnnxRuntime | None = None
    """None where it is not installed."""
    open: Subjects = ()
    spared: Subjects = ()
    """As in a Sweep, for `results`. Only a report that configure() made has any."""
    check_findings: tuple[CheckFinding, ...] = ()

    def __repr__(self) -> str:
        """The fields would fill hundreds of screens."""
        devices = ", ".join(dict.fromkeys(result.device for result in self.results)) or "no device"
        statuses = collections.Counter(result.status for result in self.results).most_common()
        counts = ", ".join(f"{count} {status}" for status, count in statuses) or "no results"
        faulty = ", ".join(dict.fromkeys(result.op for result in self.results if result.status in FAULTS))
        return f"<xcompat report on {devices}: {counts}{faulty and f'; faults in {faulty}'}>"

    @property
    def setup(self) -> Setup:
        """The kept repairs together."""
        return functools.reduce(Setup.plus, (trial.setup for trial in self.trials if trial.kept), Setup())

    @property
    def final_results(self) -> tuple[Result, ...]:
        return self.repaired.results if self.repaired else self.results

    @property
    def found(self) -> Sweep:
        """`results`, as a Sweep."""
        names = {result.device for result in self.results} | {subject[0] for subject in self.open}
        devices = tuple(device for device in self.environment.devices if device.id in names)
        return Sweep(devices, self.results, self.open, self.spared)

    def having_found(self, sweep: Sweep) -> "Report":
        return replace(self, results=sweep.results, open=sweep.open, spared=sweep.spared)

    @property
    def serves_an_app(self) -> bool:
        """Whether all that is left to test can wait until the app needs it."""
        return self.finished and all(result.status != "inconclusive" for result in self.final_results)

    @property
    def settled(self) -> bool:
        """Whether probing again would add nothing."""
        return self.serves_an_app and self.found.is_complete and (self.repaired or self.found).is_complete
