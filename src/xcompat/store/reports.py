"""Reports, stored under a key made of everything that can change them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from xcompat import __version__
from xcompat.detection.fingerprint import stack_fingerprint
from xcompat.detection.loaded import app_loaded_libraries
from xcompat.store import cache
from xcompat.variables import DEFAULT_TIMEOUT, users_environment

TYPE_CHECKING = False  # A warm configure() needs the key and no report, whose classes are slow to build.
if TYPE_CHECKING:
    from xcompat.probing.results import Report

PROBE_SOURCES = ("ops", "probing", "routing", "pipeline")
FOLDER = "reports"
KEPT_FILES = 64
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_SHORTEST_TRUSTED_WAIT = 1.0
_PREFIXES = (
    *("CUDA_", "CUDNN_", "CUBLAS", "CUFFT_", "NVIDIA_", "TORCH_", "PYTORCH_", "ATEN_", "DISABLE_ADDMM"),
    *("HIP", "HSA_", "ROC", "MIOPEN_", "AMD_", "GPU_", "AOTRITON_", "ZLUDA"),
    *("ONEDNN_", "DNNL_", "MKL_", "LD_", "DYLD_", "GLIBC_TUNABLES"),
)
# torch and its libraries set these by themselves, or they only say where to log and cache.
_IRRELEVANT = (
    *("CUDA_MODULE_LOADING", "MKL_NUM_THREADS", "MKL_THREADING"),
    *("TORCH_HOME", "TORCH_LOGS", "TORCH_NCCL_", "TORCH_COMPILE_", "TORCH_CPP_LOG", "TORCH_DISTRIBUTED_"),
)
# These differ between the ranks, folders and launchers of one stack.
_INCIDENTAL = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "PWD", "PYTHONPATH")
_FILE_VARIABLES = ("LD_PRELOAD", "LD_AUDIT", "CUDNN_ERRATA_JSON_FILE")
_LARGEST_READ = 1 << 20


def _python_path(environment: dict[str, str]) -> list[str]:
    """`xcompat run` adds a folder to it, and must share the cache with `xcompat probe`."""
    folders, ours = environment.get("PYTHONPATH", ""), os.path.join("xcompat", "launchers", "boot")
    return [each for each in folders.split(os.pathsep) if each and not each.endswith(ours)]


def _injected_files(environment: dict[str, str]) -> Iterator[str]:
    """Files that get into the worker beside torch."""
    for name in _FILE_VARIABLES:
        value = environment.get(name, "")
        yield from filter(None, value.replace(":", " ").split() if name.startswith("LD_") else [value])
    # Python looks for these before it adds the script's folder, or the current one, to its path.
    own = [each for each in map(str, sys.path) if each.endswith("-packages")]
    for folder in dict.fromkeys([*_python_path(environment), os.path.dirname(os.__file__), *own]):
        for name in ("sitecustomize.py", "usercustomize.py", "sitecustomize/__init__.py"):
            yield os.path.abspath(os.path.join(folder, name))


def stack_variables(environment: dict[str, str]) -> dict[str, str]:
    """Those that torch or a GPU library reads."""
    names = (name for name in environment if name.startswith(_PREFIXES) and not name.startswith(_IRRELEVANT))
    return {name: environment[name] for name in names}


def surroundings(
    environment: dict[str, str], loaded: tuple[str, ...]
) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that steer the stack, and a digest of each file that is injected into it."""
    names = set(stack_variables(environment))
    files = {}
    for path in (*loaded, *_injected_files(environment)):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            content = file.read(_LARGEST_READ) if status.st_size <= _LARGEST_READ else b""
            stamp = f"{status.st_size} {status.st_mtime_ns}"
            files[path] = hashlib.sha256(content).hexdigest() if content else stamp
            # Such a file may be steered by variables of its own, and then it names them.
            mentioned = {word.decode() for word in re.findall(rb"[A-Z][A-Z0-9_]{3,}", content)}
            names |= {name for name in mentioned & environment.keys() if not name.endswith(_INCIDENTAL)}
    return {name: environment[name] for name in names}, files


def key_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def stack_key() -> str:
    """Stored routes are filed under it, so what goes into it must never change."""
    environment, loaded = users_environment(), app_loaded_libraries()  # The second is slow to read.
    return key_of(
        stack_fingerprint(loaded=loaded), *surroundings(environment, loaded), _python_path(environment)
    )


def source_files(*folders: str) -> Iterator[os.DirEntry[str]]:
    """Of these folders of xcompat, in one order."""
    for folder in folders:
        for entry in sorted(os.scandir(os.path.join(_PACKAGE, folder)), key=lambda each: each.name):
            if entry.name.endswith((".py", ".json")):
                yield entry
            elif entry.is_dir() and entry.name != "__pycache__":
                yield from source_files(entry.path)


@functools.cache
def _probe_version() -> str:
    """Any change to a case, a route or a tolerance calls for a new probe."""
    content = (Path(file).read_bytes() for file in source_files(*PROBE_SOURCES))
    return hashlib.sha256(b"\0".join(content)).hexdigest()


def report_name(stack: str, device: str | None, without: frozenset[str] = frozenset()) -> str:
    variant = json.dumps([__version__, _probe_version(), device, sorted(without)])
    return f"{stack}-{hashlib.sha256(variant.encode()).hexdigest()[:8]}.json"


def load(name: str, timeout: float = DEFAULT_TIMEOUT) -> Report | None:
    """None for a missing, torn or foreign file. A hang counts as untested for a caller who will wait longer."""
    from dataclasses import replace

    from xcompat.ops import DTYPES, OPS
    from xcompat.probing.results import Report
    from xcompat.records import SCHEMA, from_json

    stored = cache.load(FOLDER, name)
    try:
        report, waited = from_json(Report, stored["report"]), float(stored.get("timeout", DEFAULT_TIMEOUT))
        known = all(each.op in OPS and each.dtype in DTYPES for each in report.results + report.final_results)
        pending = [*report.open, *report.spared, *(report.repaired.open if report.repaired else ())]
        known &= all(op in OPS and dtype in DTYPES for _, op, dtype in pending)
        if stored["schema"] != SCHEMA or not known or (report.finished and not report.results):
            return None
    except (TypeError, KeyError, ValueError):
        return None
    wanted = _SHORTEST_TRUSTED_WAIT if timeout == DEFAULT_TIMEOUT else timeout
    if waited < wanted and any(each.status == "hang" for each in report.results):
        certain = tuple(each for each in report.results if each.status != "hang" and not each.inferred)
        return replace(report, results=certain, trials=(), repaired=None, finished=False)
    return report


def store(name: str, report: Report, timeout: float = DEFAULT_TIMEOUT) -> bool:
    from xcompat.records import SCHEMA, to_json

    body = {"schema": SCHEMA, "timeout": timeout, "report": to_json(report)}
    return cache.store(FOLDER, name, body, KEPT_FILES)


def retire_others(stack: str, name: str, report: Report) -> None:
    """Remove the stack's other reports on the same devices, which would otherwise outlive a refresh."""
    devices = {result.device for result in report.results}
    for other in {file.name for file in cache.files(FOLDER, stack)} - {name}:
        older = load(other)
        if older is None or any(result.device in devices for result in older.results):
            cache.remove(FOLDER, other)


@contextlib.contextmanager
def probe_lock(name: str, on_waiting: Callable[[], None]) -> Iterator[None]:
    """Let one process probe while the others wait. Where nothing can be locked, each probes for itself."""
    with contextlib.ExitStack() as held:
        # Some file systems have no locks, and a filelock lent to an older Python may not even import.
        with contextlib.suppress(Exception):
            import filelock

            if folder := cache.writable_dir("locks"):
                lock = filelock.FileLock(folder / f"{name}.lock")
                try:
                    lock.acquire(timeout=1)
                except filelock.Timeout:
                    on_waiting()
                    lock.acquire()
                held.callback(lock.release)
        yield
