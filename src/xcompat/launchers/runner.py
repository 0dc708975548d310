"""The end of an errand that runs in the app's Python: `python -m xcompat.launchers.runner TOKEN`."""

from __future__ import annotations

import os
import sys

# `-m` puts the app's folder first, where its own json.py would replace Python's.
if __name__ == "__main__" and sys.path[:1] == [os.getcwd()]:
    del sys.path[0]

import contextlib
from typing import Any

from xcompat import detection
from xcompat.errors import UsageError, XcompatError
from xcompat.launchers import app_settings
from xcompat.launchers.stacks import Stack
from xcompat.process import dependencies
from xcompat.process.channel import Channel
from xcompat.process.protocol import Packed
from xcompat.progress import Progress
from xcompat.records import to_json


class _Forwarder(Progress):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def step(self, stage: str, done: int = 0, total: int = 0) -> None:
        self._channel.send({"step": [stage, done, total]})

    def compiling(self, seconds: float) -> None:
        self._channel.send({"compiling": seconds})


def _do(job: str, arguments: dict[str, Any], progress: Progress) -> Any:
    here = Stack()
    if job == "probe":
        return here.outcome(progress, **arguments).to_json()
    return to_json(here.tune(progress, **arguments) if job == "tune" else here.detect())


def _answer(request: Packed, progress: Progress) -> Packed:
    try:
        return {"result": _do(request["job"], request["arguments"], progress)}
    except UsageError as error:
        return {"refused": str(error)}
    except XcompatError as error:
        machine = getattr(error, "environment", None) or detection.detect()
        return {"failed": str(error), "environment": to_json(machine)}


def _main(channel: Channel) -> None:
    dependencies.borrow()
    app_settings.adopt(os.environ[app_settings.APP_FOLDER])
    if request := channel.receive():
        channel.send(_answer(request, _Forwarder(channel)))


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            _main(Channel(sys.argv[1]))
        except XcompatError as error:  # Not even detection can start.
            sys.exit(f"xcompat: {error}")
