import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.stacks import stacks

__all__ = ["stacks"]
SCENARIOS = Path(__file__).parent / "scenarios"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("whole_card") is not None)


@pytest.fixture(autouse=True)
def _share_the_card(request, tmp_path_factory):
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    import fcntl

    with open(tmp_path_factory.getbasetemp().parent / "card.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("whole_card") else fcntl.LOCK_SH)
        yield


class Rig:
    """Starts programs on a stack. All of one test's programs share its private cache."""

    def __init__(self, stacks, folder):
        self._stacks = stacks
        self._folder = folder

    def python(self, stack, *arguments, log=None, **variables):
        environment = {
            **self._stacks.environment(stack, log),
            "OMP_NUM_THREADS": "2",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=self._folder),
            "HF_HUB_OFFLINE": "1",
            **variables,
        }
        command = [sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
        with subprocess.Popen(
            command, cwd=SCENARIOS, env=environment, start_new_session=True, **pipes
        ) as process:
            try:
                out, err = process.communicate(timeout=600)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                out, err = process.communicate()
        print(f"--- {stack}: {' '.join(command[1:])} ended with {process.returncode}\n{err[-3000:]}")
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def probe(self, stack, *options, **keywords):
        done = self.python(stack, "-m", "xcompat", "probe", "--json", *options, **keywords)
        return json.loads(done.stdout)

    def failures(self, stack, mode, scenario, *options, **keywords):
        """Each check of the scenario that failed, with how. See scenarios/harness.py."""
        done = self.python(stack, f"{scenario}.py", mode, *options, **keywords)
        assert done.returncode == 0, f"the scenario did not finish: {done.stdout}"
        outcomes = dict(json.loads(line) for line in done.stdout.splitlines())
        assert outcomes
        print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
        return {name: outcome for name, outcome in outcomes.items() if outcome != "ok"}

    def together(self, *calls):
        with ThreadPoolExecutor(len(calls)) as pool:
            return list(pool.map(lambda call: call(), calls))

    def stock_and_protected(self, stack, scenario, *options):
        return self.together(
            lambda: self.failures(stack, "stock", scenario, *options),
            lambda: self.failures(stack, "xcompat", scenario, *options),
        )


@pytest.fixture
def rig(stacks, tmp_path):
    return Rig(stacks, tmp_path)
