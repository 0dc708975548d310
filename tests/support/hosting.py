"""Run comfy_host/ with a plain clone among its node packs, in a Python that has torch and no xcompat."""

import contextlib
import http.client
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support.faults import CONV, FLASH, Fault, broken
from support.launching import clone, python_with_only_torch

FAULTS = Fault(FLASH, "abort"), Fault(CONV, "nan", shape=(2, 8, 37, 37))
"""The probe finds the first. Only the host's Decode node meets the second."""
MARKUP = "<img src=x onerror=document.title='struck'>"
GPU_ERROR = "CUDA error: an illegal memory access was encountered"


def right_sum():
    """Of the Decode node's image."""
    seeded = torch.Generator().manual_seed(0)
    latent, weight = (torch.randn(*shape, generator=seeded) for shape in ((2, 8, 37, 37), (8, 8, 3, 3)))
    return pytest.approx(torch.nn.functional.conv2d(latent.double(), weight.double()).sum().item(), abs=0.01)


class Host:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process
        self.port = int(process.stdout.readline() or pytest.fail(self.console()))

    def console(self):
        return (self.folder / "console.log").read_text()

    def ask(self, method, route, body=None, headers=()):
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)
        ) as connection:
            connection.request(method, route, body and json.dumps(body), dict(headers))
            answer = connection.getresponse()
            text = answer.read()
        return answer.status, json.loads(text) if "json" in answer.getheader("Content-Type", "") else text

    def state(self):
        return self.ask("GET", "/xcompat/state")[1]

    def titles(self):
        return [notice["title"] for notice in self.state()["notices"]]

    def run(self, node, text=""):
        total = self.ask("POST", "/prompt", {"node": node, "text": text})[1]["sum"]
        return total and float(total)


@contextlib.contextmanager
def hosted(folder, before_start=lambda app: None):
    python = python_with_only_torch(folder / "venv", pytest.importorskip("aiohttp"))
    app = shutil.copytree(Path(__file__).with_name("comfy_host"), folder / "app")
    (app / "comfy").mkdir()
    clone(app / "custom_nodes" / "xcompat")
    before_start(app)
    inherited = {name: value for name, value in broken(folder, *FAULTS).items() if "XCOMPAT" not in name}
    own = {"XCOMPAT_CACHE_DIR": str(folder / "cache"), "HOME": str(folder), "XDG_CONFIG_HOME": str(folder)}
    with (
        open(folder / "console.log", "w") as console,
        subprocess.Popen(
            [python, "main.py"], cwd=app, env=inherited | own, stdout=subprocess.PIPE, stderr=console
        ) as process,
    ):
        try:
            yield Host(folder, process)
        finally:
            process.kill()
