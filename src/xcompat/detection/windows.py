"""Windows' module list and registry."""

import contextlib
import ctypes
import sys
import winreg

assert sys.platform == "win32"


_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_PROCESSOR = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
_MOST_MODULES, _LONGEST_PATH = 4096, 32768


def module_paths() -> list[str]:
    """This process's DLLs, in load order."""
    kernel32 = ctypes.WinDLL("kernel32")
    modules, size = (ctypes.c_void_p * _MOST_MODULES)(), ctypes.c_uint32()
    this_process = ctypes.c_void_p(-1)
    kernel32.K32EnumProcessModules(this_process, modules, ctypes.sizeof(modules), ctypes.byref(size))
    path = ctypes.create_unicode_buffer(_LONGEST_PATH)
    return [
        path.value
        for module in modules[: size.value // ctypes.sizeof(ctypes.c_void_p)]
        if kernel32.GetModuleFileNameW(ctypes.c_void_p(module), path, _LONGEST_PATH)
    ]


def _value(key: str, name: str) -> str:
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as opened:
            return str(winreg.QueryValueEx(opened, name)[0]).strip()
    except OSError:
        return ""


def processor_name() -> str:
    return _value(_PROCESSOR, "ProcessorNameString")


def display_adapters() -> list[tuple[str, str, str]]:
    """(name, PCI id, driver version) of each adapter that has a driver. Removed cards may linger here."""
    adapters = []
    with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _DISPLAY_ADAPTERS) as opened:
        for index in range(winreg.QueryInfoKey(opened)[0]):
            key = f"{_DISPLAY_ADAPTERS}\\{winreg.EnumKey(opened, index)}"
            if name := _value(key, "DriverDesc"):
                adapters.append((name, _value(key, "MatchingDeviceId").upper(), _value(key, "DriverVersion")))
    return adapters
