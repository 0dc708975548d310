"""The xcompat.ini in an app's folder, which holds wherever the app is started from."""

from __future__ import annotations

import os

from xcompat.store import settings_file
from xcompat.variables import variable

APP_FOLDER = "XCOMPAT_APP_FOLDER"
"""Set by an installed hook and by `xcompat run`."""


def adopt(*folders: str) -> None:
    """Point this process and its children at the first such file, unless one of higher rank exists."""
    if variable(settings_file.VARIABLE):
        return
    places = [os.path.join(folder, settings_file.NAME) for folder in (os.curdir, *filter(None, folders))]
    if file := settings_file.first_present(places):
        os.environ[settings_file.VARIABLE] = os.path.abspath(file)
