"""The saved machines in tests/detection/fixtures/, and a simulated GPU that fails as one of them says."""

import contextlib
import json
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from xcompat.detection import classify
from xcompat.detection.model import Facts, TorchView
from xcompat.ops import DTYPES, builtin_routes
from xcompat.pipeline.probe_run import ProbeRun
from xcompat.probing import coverage, repairs
from xcompat.probing.results import Report, Sweep
from xcompat.probing.sessions import Session
from xcompat.probing.setups import Setup
from xcompat.probing.supervisor import Hello, Reply
from xcompat.probing.tasks import Case, CaseReply, Describe, Description, Race, RaceReply, Timing
from xcompat.progress import Progress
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
    wider_than: int = 0
    """The last size of the first tensor, such as attention's head."""
    seconds: float = 1.0
    """Of each call, if the status is 'slow'."""
    had_room: bool = False

    def is_present(self, setup, device):
        def holds(name, value):
            if name == "preload":
                return any(value in path for path in setup.preload)
            return fnmatchcase(str((setup.variables | setup.flags).get(name, "unset")), value)

        mended = self.unless and all(holds(*each) for each in self.unless.items())
        caused = all(holds(*each) for each in self.only_with.items())
        return caused and not mended and self.architecture in (None, device.architecture)

    def strikes(self, call, route):
        return (
            (self.routes is None or route in self.routes)
            and call.dtype in self.dtypes
            and any(fnmatchcase(call.op, pattern) for pattern in self.ops)
            and (not self.wider_than or next(iter(call.tensors.values())).shape[-1] > self.wider_than)
        )


def faults_of(name):
    return [from_json(Fault, each) for each in read(name)["faults"]]


_FUSED_NEEDS_HALF = Fault("unsupported", ("sdpa*",), ("cudnn", "flash"), ("float32",))
_NO_TRITON = Fault("unsupported", routes=("triton",))


class _Worker(contextlib.AbstractContextManager):
    """A simulated TorchWorker, which answers from a list of faults. The first that strikes a case decides it."""

    timeout = start_timeout = 30

    def __init__(self, stack, setup):
        self._stack, self._setup = stack, setup

    def use(self, device, then=()):
        present = (fault for fault in self._stack.faults if fault.is_present(self._setup, device))
        self._device, self._faults = device, [_FUSED_NEEDS_HALF, _NO_TRITON, *present]

    def _reply(self, call, route):
        fault = next((fault for fault in self._faults if fault.strikes(call, route)), None)
        if fault is None or fault.status == "slow":
            return CaseReply(seconds=fault.seconds if fault else 1e-4)
        ended = fault.status in ("crash", "hang")
        return CaseReply(fault.status, fault.detail, ended=ended, had_room=fault.had_room)

    def run(self, task, timeout=None):
        if isinstance(task, Describe):
            view = TorchView(self._stack.environment.torch, self._stack.devices(self._setup), ())
            return Description(view=view, packages=("torchvision",))
        if not isinstance(task, Case | Race):
            return task.failed(Reply("unsupported"))
        if dead := next((fault for fault in self._faults if fault.at_start), None):
            return task.failed(Reply(dead.status, dead.detail, at_start=True))
        own = builtin_routes(task.call.op, self._device.runtime)
        taken = next((each for each in own if self._reply(task.call, each).status != "unsupported"), own[-1])
        self._stack.ran.append((task.call, getattr(task, "route", taken), self._setup))
        if isinstance(task, Case):
            return replace(self._reply(task.call, task.route), taken=taken)
        times = {route: Timing((self._reply(task.call, route).seconds,)) for route in (taken, *task.routes)}
        return RaceReply(taken=taken, times=times)

    def hello(self):
        return Hello()

    def open(self):
        return Reply()

    def begin(self, task):
        """Nothing runs in the background."""

    def collect(self, ticket):
        """So there is nothing to collect."""

    def restart(self):
        """It has no process."""

    def __exit__(self, *_):
        """Nor one to end."""


class SimulatedStack(ProbeRun):
    """A `repairs.Bench`. Detection, the sweep and the search are real; only the kernels are simulated."""

    def __init__(self, facts, faults):
        super().__init__(None, False, 30, Progress(), lambda report: None)
        self.environment, self.faults = classify(facts), faults
        self.retries, self.sweeps = [], []
        self.ran = []
        """The call, the route and the setup of each case and each race."""

    def devices(self, setup):
        cards = [each for each in self.environment.devices if each.id and each.runtime != "cpu"]
        if visible := setup.variables.get("HIP_VISIBLE_DEVICES"):
            cards = [cards[int(index)] for index in visible.split(",")]
        return tuple(replace(card, id=f"cuda:{index}") for index, card in enumerate(cards))

    def worker(self, setup, *_, **__):
        return _Worker(self, setup)

    def _session(self, setup):
        session = Session(self.worker(setup), None)
        session.leave_out_unused(())
        return contextlib.nullcontext(session)

    def retry(self, setup, failed, before):
        self.retries.append(setup)
        return super().retry(setup, failed, before)

    def sweep(self, setup, before, standing):
        self.sweeps.append(setup)
        return super().sweep(setup, before, standing)

    def report(self, without=(), for_an_app=False, **users_variables):
        self.sweeps.append(Setup())
        with self._session(Setup()) as session:
            nothing = coverage.as_it_stands(session, Sweep((), ()))
            found = coverage.extended(
                session, nothing, coverage.before_an_app(nothing) if for_an_app else None
            )
        report = Report(self.environment, ()).having_found(found)
        return repairs.search(report, self, users_variables, without, DATABASES)
