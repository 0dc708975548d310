"""Create one descriptor in the real library. This worker has no torch, so it restarts in a moment."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

import cffi

from xcompat.children.inside import Channel, Message
from xcompat.children.serving import serve_tasks
from xcompat.detection.loaded import load_libraries

_ffi = cffi.FFI()
_TYPED, _PLAIN = _ffi.typeof("int(*)(int, void**)"), _ffi.typeof("int(*)(void**)")
_declared: set[str] = set()
_libraries: dict[str, Any] = {}


def _function(path: str, name: str) -> Any:
    if path not in _libraries:
        if sys.platform == "win32":
            os.add_dll_directory(os.path.dirname(path))
            os.environ["PATH"] += os.pathsep + os.path.dirname(path)  # cuDNN loads its parts by name.
        _libraries[path] = _ffi.dlopen(path, _ffi.RTLD_GLOBAL)
    if name not in _declared:
        _ffi.cdef(f"void {name}(void);")
        _declared.add(name)
    if sys.platform != "win32":  # As for torch, a preloaded library's function comes first.
        with contextlib.suppress(AttributeError):
            return getattr(_ffi.dlopen(None), name)
    return getattr(_libraries[path], name)


def run(path: str, function: str, number: int | None) -> Message:
    try:
        create = _function(path, function)
    except OSError as error:
        return {"status": "inconclusive", "detail": str(error)}
    except AttributeError:
        return {"status": "unsupported", "detail": f"the library has no {function}"}
    handle = _ffi.new("void**")
    typed: Any = _ffi.cast(_PLAIN if number is None else _TYPED, create)
    code = typed(handle) if number is None else typed(number, handle)
    return {"status": "unsupported", "detail": f"status {code}"} if code else {"status": "ok"}


def serve(channel: Channel) -> None:
    load_libraries((channel.receive() or {})["preload"])
    channel.send({"type": "hello"})
    serve_tasks(channel)
