"""Create one descriptor in the real library. This worker has no torch, so it restarts in a moment."""

from __future__ import annotations

import ctypes
import functools
import os
import sys

from xcompat.detection import foreign
from xcompat.detection.loaded import load_libraries, load_library
from xcompat.process.channel import Channel, Message
from xcompat.process.server import serve_tasks


@functools.cache
def _handle(path: str) -> int:
    if sys.platform == "win32":
        os.add_dll_directory(os.path.dirname(path))
        os.environ["PATH"] += os.pathsep + os.path.dirname(path)  # cuDNN loads its parts by name.
        return load_library(path)
    load_library(path)
    return ctypes.CDLL(None)._handle  # As for torch, a preloaded library's function comes first.


def run(path: str, function: str, number: int | None) -> Message:
    try:
        handle = _handle(path)
    except OSError as error:
        return {"status": "inconclusive", "detail": str(error)}
    kind = () if number is None else (number,)
    create = foreign.function(f"int {function}({'int, ' * len(kind)}void **);", handle, function)
    if create is None:
        return {"status": "unsupported", "detail": f"the library has no {function}"}
    code = create(*kind, ctypes.c_void_p())
    return {"status": "unsupported", "detail": f"status {code}"} if code else {"status": "ok"}


def serve(channel: Channel) -> None:
    load_libraries((channel.receive() or {})["preload"])
    channel.send({"type": "hello"})
    serve_tasks(channel)
