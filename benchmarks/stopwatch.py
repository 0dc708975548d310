"""Times `configure()` in a fresh interpreter: `python -m benchmarks.stopwatch alone|before|after`.

It imports nothing beforehand that xcompat would otherwise have to pay for.
"""

import sys
import time
from importlib.machinery import SourceFileLoader

_STARTS_A_CHILD = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", "os.exec"}
seconds = {"configure": 0.0, "torch": 0.0, "routes": 0.0}
children = []
in_torch = False


def timed_exec(loader, module, execute=SourceFileLoader.exec_module):
    """Times torch's own code, which sets it apart from what xcompat does around its import."""
    global in_torch
    if module.__name__ != "torch":
        return execute(loader, module)
    in_torch, start = True, time.perf_counter()
    execute(loader, module)
    in_torch, seconds["torch"] = False, time.perf_counter() - start
    return None


def note_child(event, _):
    if event in _STARTS_A_CHILD and not in_torch:
        children.append(event)


def has_cuda_context():
    import ctypes

    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    flags, active = ctypes.c_uint(), ctypes.c_int()
    driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def load_all_routes():
    """The most that an app's first calls still have to load."""
    from xcompat.ops import FAMILIES
    from xcompat.ops.operation import operation_types

    __import__("xcompat.routing.router")
    for family in FAMILIES:
        operation_types(family)


def main(order):
    SourceFileLoader.exec_module = timed_exec
    if order == "after":
        __import__("torch")
    sys.addaudithook(note_child)
    start = time.perf_counter()
    __import__("xcompat").configure(strict=True)
    if order == "before":
        __import__("torch")
    seconds["configure"] = time.perf_counter() - start - (seconds["torch"] if order == "before" else 0)
    if order != "alone":
        start = time.perf_counter()
        load_all_routes()
        seconds["routes"] = time.perf_counter() - start
    print(__import__("json").dumps({**seconds, "children": len(children), "context": has_cuda_context()}))


if __name__ == "__main__":
    main(sys.argv[1])
