"""Reports, stored under a key made of everything that can change them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator

from xcompat import __version__, storage
from xcompat.detection.fingerprint import stack_fingerprint
from xcompat.detection.loaded import app_loaded_libraries
from xcompat.probing.results import Report
from xcompat.records import SCHEMA, from_json, to_json
from xcompat.variables import users_environment

PROBE_VERSION = 1
"""Raise it when a case, a route or a tolerance changes."""

_FOLDER = "reports"
_KEPT_REPORTS = 64
_PREFIXES = (
    *("CUDA_", "CUDNN_", "CUBLAS", "CUFFT_", "NVIDIA_", "TORCH_", "PYTORCH_", "ATEN_", "DISABLE_ADDMM"),
    *("HIP", "HSA_", "ROC", "MIOPEN_", "AMD_", "GPU_", "AOTRITON_", "ZLUDA"),
    *("ONEDNN_", "DNNL_", "MKL_", "LD_", "GLIBC_TUNABLES"),
)
# torch and its libraries set these by themselves, or they only say where to log and cache.
_IRRELEVANT = re.compile(
    r"CUDA_MODULE_LOADING|TORCH_(HOME|LOGS.*|NCCL_.*|COMPILE_.*|CPP_LOG.*)|MKL_(NUM_THR|THREADING).*"
)
_FILE_VARIABLES = ("LD_PRELOAD", "LD_AUDIT", "CUDNN_ERRATA_JSON_FILE")
_LARGEST_READ = 1 << 20


def _injected_files(environment: dict[str, str]) -> Iterator[str]:
    """Files that get into the worker beside torch."""
    for name in _FILE_VARIABLES:
        value = environment.get(name, "")
        yield from filter(None, re.split("[: ]", value) if name.startswith("LD_") else [value])
    yield from app_loaded_libraries()
    for folder in dict.fromkeys(map(str, sys.path)):
        for name in ("sitecustomize.py", "usercustomize.py"):
            path = os.path.join(folder, name)
            if os.path.exists(path):
                yield path


def _is_ours(folder: str) -> bool:
    """`xcompat run` adds a folder to the import path, and must share the cache with `xcompat probe`."""
    return folder.endswith(os.path.join("xcompat", "launchers", "boot"))


def stack_key() -> str:
    environment = users_environment()
    names = {name for name in environment if name.startswith(_PREFIXES) and not _IRRELEVANT.fullmatch(name)}
    files = {}
    for path in _injected_files(environment):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            content = file.read(_LARGEST_READ) if status.st_size <= _LARGEST_READ else b""
            files[path] = (
                hashlib.sha256(content).hexdigest() if content else f"{status.st_size} {status.st_mtime_ns}"
            )
            # Such a file may be steered by variables of its own, and then it names them.
            mentioned = {word.decode() for word in re.findall(rb"[A-Z][A-Z0-9_]{3,}", content)}
            names |= {name for name in mentioned & environment.keys() if not name.endswith("RANK")}
    python_path = [
        each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each and not _is_ours(each)
    ]
    facts = [stack_fingerprint(), {name: environment[name] for name in names}, files, python_path]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def report_name(stack: str, device: str | None, without: frozenset[str] = frozenset()) -> str:
    variant = json.dumps([__version__, PROBE_VERSION, device, sorted(without)])
    return f"{stack}-{hashlib.sha256(variant.encode()).hexdigest()[:8]}.json"


def load(name: str) -> Report | None:
    stored = storage.load(_FOLDER, name)
    try:
        return from_json(Report, stored["report"]) if stored["schema"] == SCHEMA else None
    except (TypeError, KeyError, ValueError):
        return None


def store(name: str, report: Report) -> bool:
    stored = storage.store(_FOLDER, name, {"schema": SCHEMA, "report": to_json(report)})
    with contextlib.suppress(OSError):
        folder = storage.writable_dir(_FOLDER)
        reports = sorted(folder.glob("*.json"), key=os.path.getmtime) if folder else []
        for old in reports[:-_KEPT_REPORTS]:
            old.unlink()
    return stored


@contextlib.contextmanager
def turn(name: str, on_waiting: Callable[[], None]) -> Iterator[None]:
    """Let one process probe while the others wait. Where nothing can be locked, each probes for itself."""
    import filelock

    with contextlib.ExitStack() as held:
        if folder := storage.writable_dir("locks"):
            lock = filelock.FileLock(folder / f"{name}.lock")
            with contextlib.suppress(OSError, NotImplementedError):
                try:
                    lock.acquire(timeout=1)
                except filelock.Timeout:
                    on_waiting()
                    lock.acquire()
                held.callback(lock.release)
        yield
