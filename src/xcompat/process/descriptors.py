"""File descriptors that stay clear of a process's standard streams."""

import os


def above_standard_streams(descriptor: int) -> int:
    """The same file under a number above 2.

    In a daemon that has closed its standard streams a new file takes their place, where libraries print
    into it and the app may put a file of its own.
    """
    taken = []
    try:
        while descriptor <= 2:
            taken.append(descriptor)
            descriptor = os.dup(descriptor)
    finally:
        for each in taken:
            os.close(each)
    return descriptor
