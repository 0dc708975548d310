"""The child that questions the vendors' libraries. Any call may abort, so it reports before each."""

import ctypes
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from xcompat.detection import foreign
from xcompat.detection.loaded import loaded_libraries
from xcompat.detection.model import Driver, Gpu, Library
from xcompat.process.channel import Channel
from xcompat.process.libraries import load_libraries, load_library

DECLARATIONS = """
int cuInit(unsigned int flags);
int cuDriverGetVersion(int *version);
int cuDeviceGetCount(int *count);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceGetName(char *name, int length, int device);
int cuDeviceTotalMem_v2(size_t *bytes, int device);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int hipInit(unsigned int flags);
int hipRuntimeGetVersion(int *version);
int hipGetDeviceCount(int *count);
int hipDeviceGetPCIBusId(char *address, int length, int device);
int hipGetDeviceProperties(void *properties, int device);
int hipGetDevicePropertiesR0600(void *properties, int device);
size_t cudnnGetVersion(void);
int miopenGetVersion(size_t *major, size_t *minor, size_t *patch);
void zluda_get_hip_object(void);
int zluda_get_nightly_flag(void);
"""
# Byte offsets in hipDeviceProp_t. The plain function fills the old layout even in HIP 6 and 7.
HIP_LAYOUTS = {
    "hipGetDevicePropertiesR0600": {"name": 0, "totalGlobalMem": 288, "integrated": 396, "gcnArchName": 1160},
    "hipGetDeviceProperties": {"name": 0, "totalGlobalMem": 256, "gcnArchName": 396, "integrated": 652},
}
CUDA_MAJOR, CUDA_MINOR, CUDA_INTEGRATED = 75, 76, 18
PROPERTIES_BYTES = 8192
_NAME_BYTES = 256  # ZLUDA drops its suffix from a shorter buffer.
_MOST_DEVICES = 64
_GFX = re.compile(rb"gfx[0-9a-f]{3,4}")


@dataclass(frozen=True)
class Request:
    """Load `preload`, then the first of `drivers` that loads, then each of `libraries`."""

    api: Literal["cuda", "hip"] | None = None
    drivers: tuple[str, ...] = ()
    libraries: tuple[tuple[str, str], ...] = ()
    """Names and paths."""
    preload: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()


@dataclass(frozen=True)
class Answers:
    """All that one child has found so far."""

    call: str | None = None
    """What it does next."""
    driver: Driver | None = None
    loaded: tuple[Library, ...] = ()
    unloadable: dict[str, str] = field(default_factory=dict)
    done: bool = False


def _text(data: bytes) -> str:
    return data[:_NAME_BYTES].partition(b"\0")[0].decode("utf-8", "replace").strip()


def read_properties(data: bytes, function: str) -> dict[str, Any]:
    """A hipDeviceProp_t as a Gpu's fields. In an unknown layout only the two strings can be trusted."""
    offsets = HIP_LAYOUTS[function]
    gfx = _GFX.match(data, offsets["gcnArchName"])
    gpu: dict[str, Any] = {"name": _text(data), "source": function}
    if gfx:
        gpu["memory_bytes"] = int.from_bytes(data[offsets["totalGlobalMem"] :][:8], "little")
        gpu["integrated"] = any(data[offsets["integrated"] :][:4])
    if gfx := gfx or _GFX.search(data, _NAME_BYTES):
        gpu["architecture"] = gfx[0].decode()
    return gpu


class _Questions:
    def __init__(self, tell: Callable[[Answers], None]) -> None:
        self._tell = tell
        self._handle = 0
        self._driver: Driver | None = None
        self._gpus: dict[int, Gpu] = {}
        self._loaded: tuple[Library, ...] = ()
        self._versions: dict[str, dict[str, str]] = {}
        self.unloadable: dict[str, str] = {}

    def report(self, call: str | None) -> None:
        """Say what is known, and which call comes next, if any."""
        driver = self._driver and replace(self._driver, gpus=tuple(self._gpus.values()))
        loaded = tuple(replace(each, **self._versions.get(each.name, {})) for each in self._loaded)
        self._tell(Answers(call, driver, loaded, self.unloadable, done=call is None))

    def _note_driver(self, **fields: Any) -> None:
        self._driver = replace(self._driver or Driver(), **fields)

    def _note_gpu(self, index: int, **fields: Any) -> None:
        self._gpus[index] = replace(self._gpus.get(index, Gpu()), **fields)

    def open(self, path: str) -> bool:
        self.report(f"loading {path}")
        try:
            self._handle = load_library(path)
        except OSError as error:
            self.unloadable[path] = str(error)
            return False
        self._loaded = loaded_libraries()
        return True

    def _find(self, function: str) -> foreign.Function | None:
        return foreign.function(DECLARATIONS, self._handle, function)

    def _call(self, function: str, *arguments: Any) -> int | None:
        """The function's result, or None if the library lacks it."""
        if (found := self._find(function)) is None:
            return None
        self.report(function)
        return found(*arguments)

    def _number(self, function: str, *arguments: int, kind: Any = ctypes.c_int) -> int | None:
        answer = kind()
        return int(answer.value) if self._call(function, answer, *arguments) == 0 else None

    def _string(self, function: str, device: int) -> str | None:
        answer = ctypes.create_string_buffer(_NAME_BYTES)
        status = self._call(function, answer, _NAME_BYTES, device)
        return _text(answer.raw) if status == 0 else None

    def _start(self, init: str, count: str) -> range:
        status = self._call(init, 0)
        self._note_driver(status=status)
        return range(min(self._number(count) or 0, _MOST_DEVICES) if status == 0 else 0)

    def cuda(self) -> None:
        extras = ("zluda_get_hip_object", "zluda_get_nightly_flag")
        self._note_driver(exports=tuple(filter(self._find, extras)))
        self._note_driver(version=self._number("cuDriverGetVersion"))
        for index in self._start("cuInit", "cuDeviceGetCount"):
            device = self._number("cuDeviceGet", index) or 0
            self._note_gpu(index, name=self._string("cuDeviceGetName", device) or "", source="CUDA driver")
            major, minor = (
                self._number("cuDeviceGetAttribute", id, device) for id in (CUDA_MAJOR, CUDA_MINOR)
            )
            self._note_gpu(index, architecture=f"sm_{major}{minor or 0}" if major else None)
            self._note_gpu(
                index, memory_bytes=self._number("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)
            )
            integrated = self._number("cuDeviceGetAttribute", CUDA_INTEGRATED, device)
            self._note_gpu(index, integrated=None if integrated is None else bool(integrated))

    def hip(self) -> None:
        self._note_driver(version=self._number("hipRuntimeGetVersion"))
        for index in self._start("hipInit", "hipGetDeviceCount"):
            for function in HIP_LAYOUTS:
                properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
                if self._call(function, properties, index) == 0:
                    self._note_gpu(index, **read_properties(properties.raw, function))
                    break
            self._note_gpu(index, pci=(self._string("hipDeviceGetPCIBusId", index) or "").lower() or None)

    def version(self, name: str) -> None:
        """Of the cuDNN or MIOpen that was opened last."""
        if name == "cudnn" and (number := self._call("cudnnGetVersion")):
            major, rest = divmod(number, 10000 if number >= 90000 else 1000)
            self._versions[name] = {
                "version": f"{major}.{rest // 100}.{rest % 100}",
                "source": "cudnnGetVersion",
            }
        elif name == "miopen":
            parts = [ctypes.c_size_t() for _ in range(3)]
            if self._call("miopenGetVersion", *parts) == 0:
                version = ".".join(str(part.value) for part in parts)
                self._versions[name] = {"version": version, "source": "miopenGetVersion"}
        self._loaded = loaded_libraries()


def serve(channel: Channel) -> None:
    questions, request = _Questions(channel.tell), channel.hear()
    if not isinstance(request, Request):
        return
    if sys.platform == "win32":  # pip's ROCm spreads DLLs that need each other over several folders.
        for folder in request.folders:
            os.add_dll_directory(folder)
    questions.report("loading the app's libraries")
    questions.unloadable |= load_libraries(request.preload)
    if any(map(questions.open, request.drivers)):
        questions.cuda() if request.api == "cuda" else questions.hip()
    for name, path in request.libraries:
        if questions.open(path):
            questions.version(name)
    questions.report(None)
