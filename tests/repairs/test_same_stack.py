"""The real torch worker, beside an app that loaded stand-ins of ZLUDA by full path as SD.Next does."""

import json
import subprocess
import sys

from support.standins import standins

__all__ = ["standins"]
APP = """
import ctypes, json, sys
from dataclasses import replace
from types import SimpleNamespace
from xcompat.detection.model import Device, Library
from xcompat.errors import XcompatError
from xcompat.probing.setups import Setup
from xcompat.probing.sessions import Session, reject_another_stack
from xcompat.probing.tasks import TorchWorker

def objection(view):
    try:
        reject_another_stack(view)
    except XcompatError as error:
        return str(error)

*by_hand, other = sys.argv[1:]
for path in by_hand:
    ctypes.CDLL(path)
with TorchWorker(Setup(), 30) as worker:
    view = Session(worker, "cpu").view
found = {
    "loaded": [each.path for each in view.libraries],
    "same": objection(view),
    "library": objection(replace(view, libraries=(Library("cublas", path=other),))),
}
cuda = SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 1, get_device_name=lambda _: "A [ZLUDA]")
sys.modules["torch"] = SimpleNamespace(cuda=cuda)
print(json.dumps(found | {"device": objection(replace(view, devices=(Device("B", "cuda", "cuda:0"),)))}))
"""


def test_the_worker_loads_the_apps_zluda_and_any_other_stack_is_rejected(standins, tmp_path):
    driver = standins.install("zluda-lshqqytiger", tmp_path / ".zluda/libcuda.so.1")
    cublas = standins.install("zluda-library", tmp_path / ".zluda/libcublas.so.11")
    other = standins.install("vendor-library", tmp_path / "nvidia/libcublas.so.11")
    found = json.loads(subprocess.check_output([sys.executable, "-c", APP, driver, cublas, other]))
    assert {str(driver), str(cublas)} <= set(found["loaded"])
    assert found["same"] is None
    assert f"the app has loaded {cublas}, but the probe got {other}" in found["library"]
    assert "the app uses A [ZLUDA], but the probe got B" in found["device"]
