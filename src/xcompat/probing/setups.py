"""Apart from results.py, so that installing a policy need not import every kind of result."""

from dataclasses import dataclass, field

from xcompat.records import Value


@dataclass(frozen=True, eq=False, repr=False)
class Setup(Value):
    """A change to the process that may repair a fault."""

    variables: dict[str, str] = field(default_factory=dict)
    preload: tuple[str, ...] = ()
    flags: dict[str, bool] = field(default_factory=dict)

    def plus(self, other: "Setup") -> "Setup":
        return Setup(self.variables | other.variables, self.preload + other.preload, self.flags | other.flags)
