"""Inside a command under `xcompat tune`: count its calls, and note how to become that process again."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from xcompat.calls import Call, Watch
from xcompat.detection.loaded import app_loaded_libraries
from xcompat.records import to_json
from xcompat.store.cache import write_atomically
from xcompat.tuning.demand import TUNABLE

FOLDER = "XCOMPAT_TUNE_FOLDER"
_SAVE_EVERY_SECONDS = 2.0
_MOST_SIGNATURES = 20_000


@dataclass(frozen=True)
class Recording:
    python: str
    import_path: tuple[str, ...]
    variables: dict[str, str]
    libraries: tuple[str, ...]
    calls: tuple[Call, ...] = ()
    counts: tuple[int, ...] = ()


class _Counter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process = (
            sys.executable,
            tuple(map(os.path.abspath, sys.path)),
            dict(os.environ),
            app_loaded_libraries(),
        )
        self._counts: dict[tuple[str, ...], tuple[Call, int]] = {}
        self._changed, self._saver, self._saving = False, 0, threading.Lock()
        atexit.register(self._save)

    def begin(self, call: Call, route: str) -> None:
        if call.op.startswith(TUNABLE):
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
        with self._saving, contextlib.suppress(OSError):
            if self._changed:
                self._changed = False
                calls, counts = zip(*list(self._counts.values()), strict=True)
                recording = to_json(Recording(*self._process, calls, counts))
                write_atomically(self._folder / f"{os.getpid()}.json", json.dumps(recording))


def watch() -> Watch:
    return Watch(_Counter(Path(os.environ[FOLDER])), thorough=True)
