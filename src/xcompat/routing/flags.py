"""torch's process-wide flags: set, held against the app's resets, and restored."""

from __future__ import annotations

from xcompat.ops import LIBRARY_ROUTES, LIBRARY_WORDS, OPS, library_flag, private
from xcompat.policy.model import Policy
from xcompat.text import say


class Flags:
    def __init__(self, policy: Policy) -> None:
        self._wanted = {flag.name: flag.value for flag in policy.flags}
        self._held = {name: value for repair in policy.repairs for name, value in repair.setup.flags.items()}
        self._library = LIBRARY_ROUTES[policy.runtime]
        self._switch = library_flag(policy.runtime)
        most_used = next(op.name for op in OPS.values() if not op.variant)
        library_is_sound = self._wanted.get(self._switch, True) and any(
            self._library in routes.get(f"{most_used} float32", ()) for routes in policy.verified.values()
        )
        if policy.keep_library_on and library_is_sound:
            self._held[self._switch] = True
        # Apps switch MIOpen off for its searches at sizes far beyond the probe's. ZLUDA's cuDNN is MIOpen too.
        self._may_hint = library_is_sound and policy.runtime not in ("rocm", "zluda")
        self.are_held = any(name.startswith(("cudnn.", "onednn.")) for name in self._held)
        """Whether a flag of the convolution library must be put back before any call."""
        self._before: dict[str, bool] = {}

    def _set(self, name: str, value: bool) -> bool:
        current = private.get_flag(name)
        if current != value:
            self._before.setdefault(name, current)
            private.set_flag(name, value)
        return current != value

    def apply(self) -> None:
        for name, value in (self._held | self._wanted).items():
            self._set(name, value)

    def hold(self) -> bool:
        """Put back the flags that a repair or a setting needs; True if the app had changed one."""
        changed = [self._set(name, value) for name, value in self._held.items()]
        if self._may_hint and not private.get_flag(self._switch):
            self._may_hint = False  # Say it once.
            say(
                f"The app has switched {LIBRARY_WORDS[self._library]} off, but its convolutions work here. To switch "
                "it back on, put 'keep_library_on = yes' under [options] in xcompat.ini."
            )
        return any(changed)

    def restore(self) -> None:
        for name, value in self._before.items():
            private.set_flag(name, value)
        self._before.clear()
