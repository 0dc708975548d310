"""Run one convolution on one provider of onnxruntime, twice, and see where it really ran."""

import contextlib
import io
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy
import torch

from xcompat import failures
from xcompat.calls import Call
from xcompat.ops import tolerance
from xcompat.probing.onnx import CPU
from xcompat.probing.tasks import OnnxCase, OnnxReply
from xcompat.probing.worker.onnx_model import convolution_model
from xcompat.probing.worker.onnx_providers import runtime
from xcompat.probing.worker.prepared_call import PreparedCall
from xcompat.probing.worker.verdicts import difference

_RUNS = 2


def _viewed(array: Any) -> torch.Tensor:
    """By its buffer, because an old torch cannot talk to numpy 2."""
    return torch.frombuffer(array, dtype=getattr(torch, array.dtype.name)).view(array.shape)


def _session(model: bytes, provider: str, options: dict[str, str], scratch: str) -> Any:
    onnxruntime = runtime()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.enable_mem_pattern = provider != "DmlExecutionProvider"
    settings.enable_profiling = True  # Only the profile names each node's provider in every version.
    settings.profile_file_prefix = os.path.join(scratch, "profile")
    return onnxruntime.InferenceSession(model, settings, providers=[(provider, options)])


def _convolution_providers(session: Any) -> set[str]:
    events = json.loads(Path(session.end_profiling()).read_text("utf-8", "replace"))
    nodes = (event.get("args", {}) for event in events)
    return {node.get("provider") for node in nodes if "Conv" in node.get("op_name", "")}


def _failure(detail: str, message: str) -> OnnxReply:
    if failures.classify(message) == "memory" or "Failed to allocate memory" in message:
        return OnnxReply("inconclusive", "out of memory")
    return OnnxReply("error", detail)


def _fallback(stage: Literal["session", "run"], when: str, printed: str) -> OnnxReply:
    """If nothing was printed, the supervisor adds the library's log."""
    verdict = _failure(f"silently falls back to the CPU {when}", printed)
    fallback = stage if verdict.status == "error" else None
    return replace(verdict, stderr=printed.strip()[:4000], fallback=fallback)


def _examine(call: Call, provider: str, options: dict[str, str], scratch: str) -> OnnxReply:
    prepared = PreparedCall(call)
    expected, args = prepared.expected[0], prepared.args
    arrays = {name: numpy.empty(spec.shape, spec.dtype) for name, spec in call.tensors.items()}
    for name, array in arrays.items():
        _viewed(array).copy_(getattr(args, name))
    model = convolution_model(call.options, arrays, tuple(expected.shape))
    with contextlib.redirect_stdout(io.StringIO()) as printed:  # onnxruntime prints the errors that it hides.
        session = _session(model, provider, options, scratch)
        if provider not in session.get_providers():
            return _fallback("session", "when a model is loaded", printed.getvalue())
        outputs = [session.run(None, {"input": arrays["input"]})[0] for _ in range(_RUNS)]
        if provider not in session.get_providers():
            return _fallback("run", "when a model runs", printed.getvalue())
    gap = max(difference(_viewed(output.copy()), expected) for output in outputs)
    if gap > tolerance(call if provider == CPU else replace(call, device="cuda")):
        return OnnxReply("wrong", f"off by {gap:.2g} of the largest value")
    return OnnxReply(on_cpu=CPU in _convolution_providers(session) - {provider})


def run(task: OnnxCase) -> OnnxReply:
    try:
        return _examine(task.call, task.provider, task.options, task.scratch)
    except Exception as error:
        return _failure(failures.first_line(error), str(error))
