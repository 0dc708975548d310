import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.faults import broken
from support.launching import run, xcompat

import xcompat as library

APP = Path(__file__).parents[1] / "support" / "image_app.py"


@pytest.fixture(autouse=True)
def _needs_wrapping():
    if sys.platform == "win32" or not hasattr(torch.library, "get_kernel"):
        pytest.skip("needs POSIX exit codes, and a torch whose kernels can be wrapped")


class Machine:
    """It was healthy when it was probed, so the probe knows nothing of the faults."""

    def __init__(self, environment, faults):
        self.environment, self._faults = environment, faults

    def breaks(self, *faults):
        self._faults.write_text(json.dumps([fault._asdict() for fault in faults]))

    def xcompat(self, *arguments, **variables):
        return xcompat(*arguments, env=self.environment | variables)

    def app(self, command, *arguments, **variables):
        return self.xcompat(*command.split(), "--", sys.executable, APP, *arguments, **variables)

    def unprotected(self, *arguments):
        return run(sys.executable, APP, *arguments, env=self.environment)

    def rules(self):
        return json.loads(self.xcompat("learned", "--json").stdout)["rules"]


@pytest.fixture(scope="session")
def probed_machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    variables = {"PASSING_FAULTS": str(folder / "faults.json"), "XCOMPAT_CACHE_DIR": str(folder / "cache")}
    machine = Machine(broken(folder) | variables | {"XDG_CONFIG_HOME": str(folder)}, folder / "faults.json")
    machine.breaks()
    assert machine.app("run", 24).returncode == 0
    return machine


@pytest.fixture
def machine(probed_machine):
    for folder in ("learned", "findings", "journals", "plans"):
        shutil.rmtree(Path(probed_machine.environment["XCOMPAT_CACHE_DIR"], folder), ignore_errors=True)
    probed_machine.breaks()
    return probed_machine


@pytest.fixture(scope="session")
def healthy_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def configured(healthy_cache, monkeypatch):
    """xcompat in this process."""
    monkeypatch.setenv("XCOMPAT_CACHE_DIR", os.fspath(healthy_cache))
    configuration = library.configure(quiet=True, strict=True)
    yield configuration
    configuration.undo()
    for folder in ("learned", "findings"):
        shutil.rmtree(healthy_cache / folder, ignore_errors=True)
