"""Inside a command under `xcompat tune`: count its calls, and note how to become that process again."""

import atexit
import os
import threading
import time
from dataclasses import dataclass

from xcompat.calls import Call, Watch
from xcompat.detection.loaded import app_loaded_libraries
from xcompat.launchers.torch_import import RUN_FOLDER
from xcompat.ops import OPS, routes_of
from xcompat.process import mailbox
from xcompat.process.jobs import Interpreter

_SAVE_EVERY_SECONDS = 2.0
_MOST_SIGNATURES = 20_000


@dataclass(frozen=True)
class Recording:
    interpreter: Interpreter
    calls: tuple[Call, ...]
    counts: tuple[int, ...]
    flags_off: tuple[str, ...] = ()
    """Those that were off at every call whose routes they govern."""


class _Counter:
    def __init__(self) -> None:
        self._run, self._interpreter = os.environ[RUN_FOLDER], Interpreter.current(app_loaded_libraries())
        self._counts: dict[tuple[str, ...], tuple[Call, int]] = {}
        self._ever_on: dict[str, bool] = {}
        self._changed, self._saver, self._saving = False, 0, threading.Lock()
        atexit.register(self._save)

    def begin(self, call: Call, route: str) -> None:
        if OPS[call.op].tunable:
            from xcompat.ops.private import get_flag  # The app has imported torch by now.

            for each in routes_of(call.op, "cpu" if call.device == "cpu" else "cuda"):
                if each.flag and not self._ever_on.get(each.flag):
                    self._ever_on[each.flag] = get_flag(each.flag)
            key = call.device, call.op, call.dtype, call.signature()
            if key in self._counts or len(self._counts) < _MOST_SIGNATURES:
                self._counts[key] = call, self._counts.get(key, (call, 0))[1] + 1
                self._changed = True
            if self._saver != os.getpid():  # A webui is usually ended by a signal, with no exit handlers.
                self._saver, self._saving = os.getpid(), threading.Lock()
                threading.Thread(target=self._keep_saving, daemon=True).start()

    def end(self, call: Call) -> None:
        pass

    def _keep_saving(self) -> None:
        while True:
            time.sleep(_SAVE_EVERY_SECONDS)
            self._save()

    def _save(self) -> None:
        with self._saving:
            if self._changed:
                self._changed = False
                calls, counts = zip(*list(self._counts.values()), strict=True)
                off = tuple(flag for flag, was_on in list(self._ever_on.items()) if not was_on)
                mailbox.post(self._run, Recording(self._interpreter, calls, counts, off))


def watch() -> Watch:
    return Watch(_Counter(), thorough=True)
