"""configure() as an app meets it: in a new process, on this machine's real CPU."""

import os
import subprocess
import sys

import pytest
from support.processes import script

# Each process that imports torch leaves a line, so the lines count the workers.
COUNTER = """
import os, sys
def audit(event, arguments):
    if event == "import" and arguments[0] == "torch":
        with open(os.path.join(os.path.dirname(__file__), "workers"), "a") as log:
            print(os.getpid(), file=log)
sys.addaudithook(audit)
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "sitecustomize.py").write_text(COUNTER)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "XCOMPAT_CACHE_DIR": str(folder / "cache"),
        "XDG_CONFIG_HOME": str(folder),
        "CUDA_VISIBLE_DEVICES": "",
    }
    started = [
        subprocess.Popen(
            [sys.executable, "-c", "import xcompat; print(xcompat.configure(strict=True))"],
            env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "8"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(8)
    ]
    said = [each.communicate(timeout=300)[0] for each in started]
    return environment, said, set((folder / "workers").read_text().split())


def test_eight_ranks_probe_once(ranks):
    _, said, workers = ranks
    assert len(workers) == 1 and len(set(said)) == 1
    assert said[0].startswith("cpu: nothing needs rerouting")


def test_a_warm_start_has_no_child_and_no_heavy_import(ranks):
    code = """
        import sys
        children, before = [], set(sys.modules)
        sys.addaudithook(lambda event, _: event.startswith(("subprocess", "os.fork", "os.posix_spawn"))
                         and children.append(event))
        import xcompat
        print(xcompat.configure(strict=True).summary())
        print(children, {"torch", "typer", "rich", "cffi", "filelock", "dataclasses"} & set(sys.modules) - before)
    """
    summary, costs = script(code, env=ranks[0]).splitlines()
    assert summary == ranks[1][0].splitlines()[0] and costs == "[] set()"


def test_the_policy_takes_hold_when_torch_is_imported_unless_it_was_undone(ranks):
    code = """
        import importlib.util, sys, xcompat
        finders = list(sys.meta_path)
        xcompat.configure(flags={"sdpa.flash": False}, strict=True).undo()
        made = xcompat.configure(flags={"onednn.enabled": False}, strict=True)
        importlib.util.find_spec("torch")
        import torch
        print(torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled())
        made.undo()
        print(torch.backends.mkldnn.enabled, type(torch.__loader__).__name__)
        print([each for each in sys.meta_path if "xcompat" in type(each).__module__])
    """
    assert script(code, env=ranks[0]).split() == ["False", "True", "True", "SourceFileLoader", "[]"]


def test_a_device_that_does_not_exist_warns_and_names_those_that_do(ranks):
    code = """
        import warnings, xcompat
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(xcompat.configure("cuda:7").decisions, caught[0].message, caught[0].filename)
    """
    said = script(code, env=ranks[0])
    assert said.startswith("() ") and "no device cuda:7; it has cpu" in said and said.endswith("<string>")


def test_importing_xcompat_changes_nothing():
    code = """
        import os, sys
        before = dict(os.environ), list(sys.meta_path), set(sys.modules)
        import xcompat
        print((dict(os.environ), sys.meta_path) == before[:2], {"torch", "typer"} & set(sys.modules))
    """
    assert script(code) == "True set()"
