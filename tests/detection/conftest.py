import os

import pytest
from support.rocm import rocm
from support.standins import Machine, standins

__all__ = ["rocm", "standins"]


@pytest.fixture(params=["linux", pytest.param("windows", marks=pytest.mark.rig)])
def machine(request, standins, tmp_path):
    """On Linux, and under Wine. Its folder has a space and letters outside every legacy code page."""
    if os.path.exists("/dev/kfd"):
        pytest.skip("a real AMD card would be listed beside the stand-ins")
    return Machine(standins, tmp_path / "Józef 日本", windows=request.param == "windows")
