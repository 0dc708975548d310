"""Real torch, kernels that really abort at one shape, and the real probe, worker and router."""

import json
import re
import signal
import sys

import pytest
import torch
from support.faults import CONV, Fault, broken
from support.launching import python_with_only_torch, run, write, xcompat

from xcompat.launchers.installing import install

pytestmark = pytest.mark.skipif(
    sys.platform == "win32" or not hasattr(torch.library, "get_kernel"),
    reason="needs POSIX exit codes, and a torch whose kernels can be broken at one shape",
)
APP = """
import glob, runpy, sys

for extension in glob.glob("custom_nodes/*/prestartup_script.py"):
    runpy.run_path(extension)
import torch

for step in sys.argv[1:]:
    if step == "conv":
        image, weight = torch.randn(2, 24, 37, 41), torch.randn(16, 24, 3, 3)
        got, wanted = torch.conv2d(image, weight), torch.conv2d(image.double(), weight.double())
    else:
        scores = torch.randn(3, 977)
        got, wanted = scores.topk(5).values, scores.double().sort(descending=True).values[:, :5]
    assert torch.allclose(got.double(), wanted, atol=1e-3)
print("right")
"""


def test_a_fault_at_one_shape_kills_an_app_at_most_twice(tmp_path):
    faults = Fault(CONV, "abort", shape=(2, 24, 37, 41)), Fault("aten::topk", "abort", shape=(3, 977))
    environment = broken(tmp_path, *faults)
    write(tmp_path / "app.py", APP)
    python = python_with_only_torch(tmp_path / "venv")

    def start(*steps):
        return xcompat("run", "--", python, "app.py", *steps, env=environment)

    named_by_the_journal = start("conv")
    assert named_by_the_journal.returncode == -signal.SIGABRT
    assert "during conv2d in float32 on cpu (input 2x24x37x41" in named_by_the_journal.stderr
    assert named_by_the_journal.stderr.endswith("Start the app again.\n")
    assert "xcompat run" not in named_by_the_journal.stderr
    screen = " ".join(xcompat("probe", "--app", ".", env=environment).stdout.split())
    assert "crashes at input 2x24x37x41" in screen and "Every test passed" not in screen

    unnamed = start("conv", "topk")
    assert (unnamed.returncode, "next run records" in unnamed.stderr) == (-signal.SIGABRT, True)
    recorded = start("conv", "topk")
    assert (recorded.returncode, "during topk" in recorded.stderr) == (-signal.SIGABRT, True)

    cured = start("conv", "topk")
    assert (cured.returncode, cured.stdout) == (0, "right\n")
    standing, *changes, summary = cured.stderr.splitlines()
    assert standing.startswith("xcompat: You are protected.") and summary.startswith("xcompat: cpu: 2 ops")
    assert len({re.search(r"learned route (\w+)", line)[1] for line in changes}) == 2

    write(tmp_path / "main.py")
    write(tmp_path / "comfy" / "ops.py")
    assert "protect your app" in xcompat("probe", "--app", tmp_path, env=environment).stdout
    install(tmp_path)
    assert "is installed in this app" in xcompat("probe", "--app", tmp_path, env=environment).stdout
    hooked = run(python, "app.py", "conv", "topk", env=environment)
    assert (hooked.returncode, hooked.stdout, hooked.stderr) == (0, "right\n", cured.stderr)

    ids = {
        rule["call"]["op"]: rule["id"] for rule in json.loads(xcompat("learned", "--json").stdout)["rules"]
    }
    assert set(ids) == {"conv2d", "topk"}
    assert xcompat("learned", "--forget", ids["topk"]).stdout.startswith(f"Forgot {ids['topk']}: topk")
    listed = xcompat("learned").stdout
    assert (ids["conv2d"] in listed, ids["topk"] in listed) == (True, False)
    assert json.loads(xcompat("learned", "--forget-all", "--json").stdout)["rules"] == []
    assert "Every test passed. They are" in xcompat("probe", "--app", tmp_path, env=environment).stdout


@pytest.mark.parametrize("options", [["--forget", "nothing"], ["--forget", "x", "--forget-all"]])
def test_a_wrong_request_to_forget_is_refused(options):
    done = xcompat("learned", *options)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
