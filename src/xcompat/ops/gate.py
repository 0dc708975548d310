"""What a family's own interception may ask of `routing`, which lies above it. Only type checkers load this."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from xcompat.ops.operation import Shortcut
from xcompat.ops.private import Kernel

Steps = Iterator[Callable[[], object]]
"""Changes to torch, each of which yields what undoes it."""


class Ban(Protocol):
    @property
    def device(self) -> str: ...

    @property
    def op(self) -> str: ...

    @property
    def dtype(self) -> str: ...

    @property
    def avoid(self) -> tuple[str, ...]: ...


class RouterLike(Protocol):
    operation: Any

    def settled(self, key: Hashable) -> Shortcut | None: ...


class GateLike(Protocol):
    function: str
    device_type: str
    holds_flags: bool
    """Whether a flag must be put back before any call."""
    has_open_subjects: bool
    """Whether some of its ops have yet to be tested."""

    @property
    def bans(self) -> Sequence[Ban]: ...

    def router(self) -> RouterLike | None: ...

    def kernel(self) -> Kernel: ...

    def override(self) -> Steps: ...

    def test_open_subjects(self) -> None: ...

    def avoids(self, route: str, op: str, like: Tensor) -> bool: ...
