"""What xcompat will change, and why."""

from dataclasses import dataclass, field
from typing import Literal

from xcompat.calls import Exempt
from xcompat.probing.setups import Setup
from xcompat.records import Value

STOCK = "stock"
"""The route that leaves an op to torch."""


@dataclass(frozen=True, eq=False, repr=False)
class Decision(Value):
    """A call that torch would run on a route in `avoid` takes the first of `routes` that suits it."""

    device: str
    op: str
    dtype: str
    avoid: tuple[str, ...]
    routes: tuple[str, ...]
    """Empty if nothing works."""
    reason: str
    source: Literal["probe", "user", "learned", "tuned"] = "probe"
    only: str | None = None
    """Limits it to one `Call.signature()`, `Call.size_class()` or trait of its family."""
    exempt: Exempt | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Flag(Value):
    """One of torch's process-wide switches, and what it is set to."""

    name: str
    value: bool
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Repair(Value):
    """A setup that was seen to cure a fault."""

    id: str
    setup: Setup
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class ActiveGuard(Value):
    """A guard that these routes need on this device."""

    id: str
    device: str
    routes: tuple[str, ...]
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Standing(Value):
    """Whether the user is protected, in their words."""

    tone: Literal["good", "doubtful", "bad"]
    headline: str
    detail: str
    card: str = ""

    @classmethod
    def unprotected(cls, why: str) -> "Standing":
        return cls("bad", "You are not protected.", why)

    def __str__(self) -> str:
        return " ".join([self.headline, self.detail, *[f"Tested on: {self.card}."] * bool(self.card)])


@dataclass(frozen=True, eq=False, repr=False)
class Policy(Value):
    """All that follows from the evidence and the settings."""

    runtime: str = "cpu"
    decisions: tuple[Decision, ...] = ()
    flags: tuple[Flag, ...] = ()
    repairs: tuple[Repair, ...] = ()
    guards: tuple[ActiveGuard, ...] = ()
    advice: tuple[str, ...] = ()
    verified: dict[str, dict[str, tuple[str, ...]]] = field(default_factory=dict)
    """For each device and 'op dtype', the routes that were seen to work, best first."""
    keep_library_on: bool = False
    onnx_providers: tuple[str | tuple[str | dict[str, str], ...], ...] = ()
    """For `InferenceSession(providers=...)`, best first: each a name, or a name and its options."""
    settings_file: str = ""
    """The file that the user's overrides came from."""
    allows_a_fault: bool = False
    """Whether those overrides let a call reach a kernel that was seen to fail. `advice` says which."""
    open: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each device, the 'op dtype' that are tested when the app first uses them."""
    spared: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Likewise those for which xcompat's own routes are tested only once torch's have all refused a call."""

    @property
    def stranded(self) -> tuple[Decision, ...]:
        """The ops that have no working route."""
        return tuple(decision for decision in self.decisions if not decision.routes)

    @property
    def notices(self) -> tuple[str, ...]:
        """What a user should hear at every start."""
        source = [f"Settings are read from {self.settings_file}."] if self.settings_file else []
        return (*source, *self.advice)

    def __str__(self) -> str:
        from xcompat.policy.wording import describe

        return "\n".join(describe(self))
