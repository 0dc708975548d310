"""Logs with known diagnoses."""

import json
from pathlib import Path

from xcompat import explain

DATA = Path(__file__).parents[1] / "diagnosis" / "data"
SIX = {
    "no-valid-algorithm": "stable-fast-convolution",
    "not-initialized": "cudnn-handle",
    "onnxruntime-heuristic": "onnxruntime-cudnn",
    "sdpa-no-plans": "cudnn-attention-torch-2.5.0",
    "zluda-cudart": "zluda-cudart",
    "zluda-descriptor": "zluda-descriptor",
}


def sample(name):
    return (DATA / "logs" / f"{name}.log").read_text(encoding="utf-8")


def records(name):
    return [json.loads(line) for line in (DATA / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()]


def ids(log, **machine):
    return [diagnosis.id for diagnosis in explain(log, **machine)]


def first(log, **machine):
    return next(iter(ids(log, **machine)), None)
