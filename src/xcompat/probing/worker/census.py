"""Create one descriptor in the real library. This worker has no torch, so it restarts in a moment."""

import ctypes
import functools
import os
import sys

from xcompat.detection import foreign
from xcompat.probing.supervisor import Hello, Preload, Reply
from xcompat.probing.tasks import CreateDescriptor
from xcompat.process.channel import Channel
from xcompat.process.libraries import load_libraries, load_library
from xcompat.process.server import serve_tasks


@functools.cache
def library_handle(path: str) -> int:
    if sys.platform == "win32":
        os.add_dll_directory(os.path.dirname(path))
        os.environ["PATH"] += os.pathsep + os.path.dirname(path)  # cuDNN loads its parts by name.
        return load_library(path)
    load_library(path)
    return ctypes.CDLL(None)._handle  # As for torch, a preloaded library's function comes first.


def run(task: CreateDescriptor) -> Reply:
    function = task.function
    try:
        handle = library_handle(task.path)
    except OSError as error:
        return Reply("inconclusive", str(error))
    kind = () if task.number is None else (task.number,)
    create = foreign.function(f"int {function}({'int, ' * len(kind)}void **);", handle, function)
    if create is None:
        return Reply("unsupported", f"the library has no {function}")
    code = create(*kind, ctypes.c_void_p())
    return Reply("unsupported", f"status {code}") if code else Reply()


def serve(channel: Channel) -> None:
    if isinstance(preload := channel.hear(), Preload):
        load_libraries(preload.paths)
    channel.tell(Hello())
    serve_tasks(channel)
