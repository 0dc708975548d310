"""Joins the panel to ComfyUI: its server, its executor and its page. All that knows ComfyUI's names is here."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from xcompat.launchers import app_startup
from xcompat.text import say

if TYPE_CHECKING:
    from xcompat.panel.state import Panel

_attached = False


def attach() -> str | None:
    """Returns the folder of the page's script, the first time: a clone and an installed hook both ask."""
    global _attached
    if _attached:
        return None
    _attached = True
    try:
        from xcompat.panel.routes import add_routes
        from xcompat.panel.state import Panel

        server, execution = sys.modules["server"].PromptServer.instance, sys.modules["execution"]
        panel = Panel(lambda: server.send_sync("xcompat", {}), app_startup.crash_account)
        add_routes(server.routes, panel)
        _watch_prompts(execution.PromptExecutor, panel)
        _watch_outputs(execution, panel)
    except Exception as error:
        say(f"the panel could not start ({type(error).__name__}: {error}). The protection does not need it.")
        return None
    return os.path.join(os.path.dirname(__file__), "web")


def _watch_prompts(executor_class: Any, panel: Panel) -> None:
    execute = executor_class.execute

    @functools.wraps(execute)
    def watched(executor: Any, *arguments: Any, **options: Any) -> Any:
        with panel.prompt(lambda: executor.reset()):
            returned = execute(executor, *arguments, **options)
        with contextlib.suppress(Exception):  # An error here would end the app's only worker.
            if failure := dict(executor.status_messages).get("execution_error"):
                error = f"{failure['exception_type']}: {failure['exception_message']}"
                panel.saw_failure(failure["node_type"], error, "".join(failure["traceback"]))
        return returned

    executor_class.execute = watched


def _has_nan(output: Any) -> bool:
    import torch

    if isinstance(output, list):
        return any(map(_has_nan, output))
    tensor = output.get("samples") if isinstance(output, dict) else output
    # The maximum is NaN if any value is, and needs no second tensor the size of a video.
    return isinstance(tensor, torch.Tensor) and tensor.numel() > 0 and bool(tensor.max().isnan())


def _watch_outputs(execution: Any, panel: Panel) -> None:
    merge = execution.merge_result_data

    @functools.wraps(merge)
    def watched(*arguments: Any, **options: Any) -> Any:
        outputs = merge(*arguments, **options)
        with contextlib.suppress(Exception):  # A node may return anything.
            node = arguments[1]
            pairs = zip(node.RETURN_TYPES, outputs, strict=False)
            if pictures := [output for kind, output in pairs if kind in ("IMAGE", "LATENT")]:
                panel.saw_output(type(node).__name__, lambda: _has_nan(pictures))
        return outputs

    execution.merge_result_data = watched
