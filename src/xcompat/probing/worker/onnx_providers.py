"""Import onnxruntime, after torch as the apps do, and list its providers."""

from __future__ import annotations

import importlib
import os
from typing import Any

from xcompat import failures
from xcompat.process.channel import Message


def runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    module = importlib.import_module("onnxruntime")
    module.disable_telemetry_events()
    return module


def run() -> Message:
    try:
        module = runtime()
        return {"status": "ok", "version": module.__version__, "providers": module.get_available_providers()}
    except Exception as error:
        return {"status": "error", "detail": failures.first_line(error)}
