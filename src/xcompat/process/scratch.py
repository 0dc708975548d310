"""A private temporary folder for child processes."""

import os
import tempfile
from contextlib import AbstractContextManager, nullcontext

NOWHERE = os.devnull
"""Stands for the folder where none can be made, which must not cost an app its protection."""


def scratch_folder(prefix: str = "xcompat-") -> AbstractContextManager[str]:
    try:
        return tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)
    except OSError:
        return nullcontext(NOWHERE)
