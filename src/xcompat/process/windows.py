"""Job Objects, which end a process tree even when its parent is killed, and process counters."""

import ctypes
import sys

assert sys.platform == "win32"

_KILL_ON_JOB_CLOSE, _DIE_ON_UNHANDLED_EXCEPTION = 0x2000, 0x400
_EXTENDED_LIMIT_INFORMATION, _BASIC_ACCOUNTING_INFORMATION = 9, 1
_PROCESS_SET_QUOTA_AND_TERMINATE = 0x0101
_NO_ERROR_DIALOGS = 0x8003

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = ctypes.c_void_p
_kernel32.OpenProcess.restype = ctypes.c_void_p


class JobObject:
    """Holds one process and all that it starts."""

    def __init__(self, pid: int) -> None:
        self._handle = ctypes.c_void_p(_kernel32.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION; LimitFlags is at byte 16.
        limits[4] = _KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION
        _kernel32.SetInformationJobObject(
            self._handle, _EXTENDED_LIMIT_INFORMATION, limits, ctypes.sizeof(limits)
        )
        process = ctypes.c_void_p(_kernel32.OpenProcess(_PROCESS_SET_QUOTA_AND_TERMINATE, False, pid))
        _kernel32.AssignProcessToJobObject(self._handle, process)
        _kernel32.CloseHandle(process)

    def page_faults(self) -> int:
        counters = (ctypes.c_uint32 * 12)()  # TotalPageFaultCount is at byte 32.
        _kernel32.QueryInformationJobObject(
            self._handle, _BASIC_ACCOUNTING_INFORMATION, counters, ctypes.sizeof(counters), None
        )
        return int(counters[8])

    def end(self) -> None:
        if self._handle:
            _kernel32.TerminateJobObject(self._handle, 1)
            _kernel32.CloseHandle(self._handle)
            self._handle = ctypes.c_void_p()


def silence_crash_dialogs() -> None:
    _kernel32.SetErrorMode(_NO_ERROR_DIALOGS)
