import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from xcompat.pipeline.configure import in_force

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Before torch loads. Its idle threads would spin on the cores that the other test processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


class RootIsNoPackage:
    """pytest would import the node pack's __init__.py, under the folder's name, which may be `xcompat`."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None


def pytest_configure(config):
    os.environ["XCOMPAT_COMMAND"] = "xcompat"  # However pytest was started, also in a module's fixtures.
    config.pluginmanager.register(RootIsNoPackage())  # This file's own hooks reach only its folder.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not (sys.platform == "linux" and torch.version.cuda and torch.cuda.is_available()):
            pytest.skip("needs Linux, an NVIDIA card and a CUDA build of torch")


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's own cache or settings."""
    home = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith("XCOMPAT_") and "_RIG" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XCOMPAT_CACHE_DIR", str(home / "cache"))
    monkeypatch.setenv("XCOMPAT_COMMAND", "xcompat")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    return home


@pytest.fixture(autouse=True)
def _nothing_stays_configured(monkeypatch):
    """The process's next test would run under it. Asking for `monkeypatch` undoes it before the patches go."""
    before = in_force()
    yield
    if in_force() is not before:
        in_force().undo()
