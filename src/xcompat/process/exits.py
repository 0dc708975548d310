"""Exit codes in plain words."""

import signal
import sys

_SIGNALS = {
    "SIGABRT": "aborted",
    "SIGSEGV": "accessed invalid memory",
    "SIGBUS": "accessed invalid memory",
    "SIGILL": "ran an instruction that this processor lacks",
    "SIGFPE": "made an arithmetic fault",
    "SIGTRAP": "hit a trap",
}
_NTSTATUS = {
    0x40000015: "aborted",
    0x80000003: "hit a trap",
    0xC0000005: "accessed invalid memory",
    0xC000001D: "ran an instruction that this processor lacks",
    0xC000007B: "could not load a damaged DLL",
    0xC000008E: "made an arithmetic fault",
    0xC0000094: "divided by zero",
    0xC00000FD: "overflowed its stack",
    0xC0000135: "could not find a DLL",
    0xC0000139: "could not find a function in a DLL",
    0xC0000142: "could not start a DLL",
    0xC0000374: "corrupted its heap",
    0xC0000409: "aborted",
    0xE06D7363: "ended on an uncaught C++ exception",
}
_WINDOWS_CTRL_C, _WINDOWS_NO_MEMORY, _WINDOWS_COMMIT_LIMIT = 0xC000013A, 0xC0000017, 0xC000012D
_WINDOWS_ABORT = 3
"""Of abort() in the older C runtimes, such as mingw's. A program may choose it too, so it proves no crash."""


def _signal_name(code: int) -> str | None:
    if not -128 < code < 0:
        return None
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"


def is_native_crash(code: int) -> bool:
    """Whether native code ended the process, rather than a user, the system or the program itself."""
    return _signal_name(code) in _SIGNALS or (code & 0xFFFFFFFF) in _NTSTATUS


def was_killed(code: int) -> bool:
    """Whether a user or a lack of memory ended the process, which says nothing about its kernels."""
    name = _signal_name(code)
    if name is not None:
        return name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")
    return (code & 0xFFFFFFFF) in (_WINDOWS_CTRL_C, _WINDOWS_NO_MEMORY, _WINDOWS_COMMIT_LIMIT)


def describe_exit(code: int) -> str:
    """Completes 'The process ...'."""
    if name := _signal_name(code):
        return f"{_SIGNALS.get(name, 'was killed')} ({name})"
    status = code & 0xFFFFFFFF
    if status > 0xFFFF:
        return f"{_NTSTATUS.get(status, 'was ended by Windows')} (0x{status:08X})"
    if code == _WINDOWS_ABORT and sys.platform == "win32":
        return f"exited with code {code}, which on Windows usually means that it aborted"
    return f"exited with code {code}"
