"""Calls into a vendor's library, for children only."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

Function = Callable[..., int]
"""Takes integers, and ctypes objects, which are passed by address."""


@functools.cache
def _parsed(declarations: str) -> Any:
    try:
        import cffi

        ffi = cffi.FFI()
        ffi.cdef(declarations)
    except Exception:  # Under a launcher this is the app's Python, where cffi may be absent or mismatched.
        return None
    return ffi


@functools.cache
def _library(declarations: str, handle: int) -> Any:
    ffi = _parsed(declarations)
    return ffi.dlopen(ffi.cast("void *", handle)) if ffi else ctypes.CDLL("", handle=handle)


def function(declarations: str, handle: int, name: str) -> Function | None:
    """The function of a loaded library, through cffi or else ctypes. None if the library lacks it."""
    ffi, found = _parsed(declarations), getattr(_library(declarations, handle), name, None)
    if found is None:
        return None

    def address(value: Any) -> Any:
        return ffi.cast("void *", ctypes.addressof(value)) if ffi else ctypes.byref(value)

    def call(*arguments: Any) -> int:
        try:
            return int(found(*(each if isinstance(each, int) else address(each) for each in arguments)))
        except (
            OSError
        ) as error:  # On Windows ctypes catches a crash, and leaves the library in no known state.
            print(error, file=sys.stderr, flush=True)
            os.abort()

    return call
