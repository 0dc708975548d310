"""The benchmarks' broken stacks, as a fixture."""

import shutil
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks.stacks import BROKEN, DESCRIPTOR_TYPES, ROOT, Stacks

__all__ = ["BROKEN", "DESCRIPTOR_TYPES", "ROOT", "stacks"]


@pytest.fixture(scope="session")
def stacks(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("the fault libraries need Linux and gcc")
    return Stacks(tmp_path_factory.mktemp("faults"))
