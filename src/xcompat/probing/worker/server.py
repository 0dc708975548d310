"""Imports torch once, then serves tasks."""

from __future__ import annotations

import importlib
import warnings

from xcompat.detection.loaded import load_libraries, loaded_libraries
from xcompat.process.channel import Channel
from xcompat.process.server import serve_tasks
from xcompat.records import to_json


def serve(channel: Channel) -> None:
    opening = channel.receive() or {}
    load_libraries(opening["preload"])
    import torch

    warnings.simplefilter("ignore")
    for task in ("describe", "start", "case", "race"):
        importlib.import_module(f"xcompat.probing.worker.{task}")
    channel.send({"type": "hello", "libraries": to_json(loaded_libraries())})
    serve_tasks(channel, may_fork=not torch.cuda.is_initialized())
