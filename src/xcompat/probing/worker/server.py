"""Imports torch once, then serves tasks."""

import importlib
import warnings

from xcompat.detection.loaded import loaded_libraries
from xcompat.probing.supervisor import Hello, Preload
from xcompat.process.channel import Channel
from xcompat.process.libraries import load_libraries
from xcompat.process.server import serve_tasks


def serve(channel: Channel) -> None:
    if isinstance(preload := channel.hear(), Preload):
        load_libraries(preload.paths)
    import torch

    warnings.simplefilter("ignore")
    for task in ("describe", "start", "case", "race"):
        importlib.import_module(f"xcompat.probing.worker.{task}")
    channel.tell(Hello(loaded_libraries()))
    # A ROCm build may start HIP or its profiler's threads at import, and a forked child cannot use those.
    serve_tasks(channel, may_fork=not (torch.cuda.is_initialized() or torch.version.hip))
