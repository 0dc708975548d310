"""Import onnxruntime, after torch as the apps do, and list its providers."""

import importlib
import os
from typing import Any

from xcompat import failures
from xcompat.probing.tasks import ListProviders, Providers


def runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    module = importlib.import_module("onnxruntime")
    module.disable_telemetry_events()
    return module


def run(task: ListProviders) -> Providers:
    try:
        module = runtime()
        return Providers(version=module.__version__, names=tuple(module.get_available_providers()))
    except Exception as error:
        return Providers("error", failures.first_line(error))
