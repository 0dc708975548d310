"""The saved machines in tests/detection/fixtures/, and a simulated GPU that fails as one of them says."""

import json
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from xcompat.detection import classify
from xcompat.detection.model import Facts
from xcompat.ops import DTYPES, OPS
from xcompat.probing import repairs
from xcompat.probing.results import Report, Sweep
from xcompat.probing.setups import Setup
from xcompat.probing.supervisor import Reply
from xcompat.probing.sweep import DeviceSweep
from xcompat.probing.tasks import CaseReply, Race, RaceReply
from xcompat.records import from_json
from xcompat.text import decode

FIXTURES = Path(__file__).parents[1] / "detection" / "fixtures"
NAMES = sorted(path.stem for path in FIXTURES.glob("*.json"))
DATABASES = Path("cache", "miopen")


def read(name):
    return json.loads(decode((FIXTURES / f"{name}.json").read_bytes()))


def saved(name):
    """What detection said, which `probe --json` keeps under 'environment'."""
    data = read(name)
    return data.get("environment", data)


def facts_of(name, **changes):
    return replace(from_json(Facts, saved(name)["facts"]), **changes)


@dataclass(frozen=True)
class Fault:
    status: str
    ops: tuple[str, ...] = ("*",)
    routes: tuple[str, ...] | None = None
    dtypes: tuple[str, ...] = DTYPES
    detail: str = "simulated"
    architecture: str | None = None
    at_start: bool = False
    """Not even the first kernel runs."""
    unless: dict[str, str] = field(default_factory=dict)
    """The variables and flags that mend it. 'preload' stands for a part of a preloaded file's name."""
    only_with: dict[str, str] = field(default_factory=dict)

    def is_present(self, setup, device):
        def holds(name, value):
            if name == "preload":
                return any(value in path for path in setup.preload)
            return fnmatchcase(str((setup.variables | setup.flags).get(name, "unset")), value)

        mended = self.unless and all(holds(*each) for each in self.unless.items())
        caused = all(holds(*each) for each in self.only_with.items())
        return caused and not mended and self.architecture in (None, device.architecture)

    def strikes(self, op, dtype, route):
        on_route = self.routes is None or route in self.routes
        return on_route and dtype in self.dtypes and any(fnmatchcase(op, pattern) for pattern in self.ops)


def faults_of(name):
    return [from_json(Fault, each) for each in read(name)["faults"]]


_FUSED_NEEDS_HALF = Fault("unsupported", ("sdpa*",), ("cudnn", "flash"), ("float32",))
_NO_TRITON = Fault("unsupported", routes=("triton",))


class _Worker:
    """Answers the real sweep from a list of faults. The first that strikes a case decides it."""

    timeout = 30

    def __init__(self, faults):
        self.faults = [_FUSED_NEEDS_HALF, _NO_TRITON, *faults]

    def fault_in(self, *subject):
        return next((fault for fault in self.faults if fault.strikes(*subject)), None)

    def run(self, task, timeout=None):
        if dead := next((fault for fault in self.faults if fault.at_start), None):
            return task.failed(Reply(dead.status, dead.detail, at_start=True))
        if isinstance(task, Race):
            return RaceReply()
        fault = self.fault_in(task.call.op, task.call.dtype, task.route)
        if fault is None or fault.status == "slow":
            return CaseReply()
        return CaseReply(fault.status, fault.detail, ended=fault.status in ("crash", "hang"))

    def timed(self, result):
        fault = result.status == "ok" and self.fault_in(*result.subject[1:])
        return replace(result, status="slow") if fault and fault.status == "slow" else result

    def use(self, device):
        """Each device has a worker of its own."""

    def begin(self, task):
        """Nothing runs in the background."""

    def collect(self, ticket):
        """So there is nothing to collect."""


class SimulatedStack:
    """A `repairs.Bench`. Detection, the sweep and the search are real; only the kernels are simulated."""

    def __init__(self, facts, faults):
        self.environment, self._faults = classify(facts), faults
        self.retries, self.sweeps = [], []

    def _devices(self, setup):
        cards = [each for each in self.environment.devices if each.id and each.runtime != "cpu"]
        if visible := setup.variables.get("HIP_VISIBLE_DEVICES"):
            cards = [cards[int(index)] for index in visible.split(",")]
        return tuple(replace(card, id=f"cuda:{index}") for index, card in enumerate(cards))

    def _worker(self, setup, device):
        return _Worker([fault for fault in self._faults if fault.is_present(setup, device)])

    def retry(self, setup, failed):
        self.retries.append(setup)
        (device,) = (each for each in self._devices(setup) if each.id == failed.device)
        sweep = DeviceSweep(self._worker(setup, device), device, [failed.op])
        return sweep.only(failed.op, failed.dtype, failed.route).status == "ok"

    def sweep(self, setup):
        self.sweeps.append(setup)
        results = []
        for device in self._devices(setup):
            worker = self._worker(setup, device)
            results += map(worker.timed, DeviceSweep(worker, device, OPS).run())
        return Sweep(self._devices(setup), tuple(results))

    def report(self, without=(), **users_variables):
        found = self.sweep(Setup())
        trials, repaired = repairs.search(self.environment, found, self, users_variables, without, DATABASES)
        return Report(self.environment, found.results, trials=trials, repaired=repaired)
