"""Probing on demand with real workers and really broken kernels, on a CPU that is told to wait as a GPU does."""

import json
from pathlib import Path

import pytest
from support.faults import FLASH, Fault, broken
from support.policies import needs_wrapping
from support.processes import TESTS, python

from xcompat.pipeline.probe_run import ON_DEMAND_ON_THE_CPU

pytestmark = needs_wrapping
FAULTS = (
    Fault("aten::_convolution", "abort", transposed=True),
    Fault("aten::convolution_backward", "wrong", transposed=False),
    Fault(f"{FLASH}_backward", "nan"),
    Fault("aten::native_layer_norm", "wrong", dtype="float32"),
)
INFERENCE = """
import json, multiprocessing, os

def errors():
    import torch
    from torch.nn import functional as F

    torch.manual_seed(0)
    image, weight = torch.randn(2, 8, 12, 12), torch.randn(8, 8, 4, 4)
    calls = (lambda x, w: F.conv_transpose2d(x, w, stride=2), lambda x, w: F.layer_norm(x, [12]))
    return [float((call(image, weight) - call(image.double(), weight.double())).abs().max()) for call in calls]

if __name__ == "__main__":
    import xcompat
    made = xcompat.configure(strict=True)
    at_start = str(made)
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # Both meet the open ops at about one time.
        childs = pool.apply_async(errors)
        import torch
        os.environ["KERNEL_FAULTS"] = "[]"  # The worker must meet the stack as configure() did.
        found = errors() + childs.get()
    ops = sorted({result.op for result in made.report.results})
    print(json.dumps({"error": max(found), "at_start": at_start, "policy": str(made), "ops": ops}))
"""


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("late")
    environment = broken(folder, *FAULTS) | {
        "XCOMPAT_CACHE_DIR": str(folder / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        ON_DEMAND_ON_THE_CPU: "1",
    }
    (folder / "infer.py").write_text(INFERENCE)

    def start(*arguments):
        done = python(*arguments, env=environment)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1]) | {"stderr": done.stderr}

    training = Path(TESTS, "support", "model_app.py"), "protected"
    return start(folder / "infer.py"), start(*training), start(*training)


def test_inference_is_right_and_tests_no_gradient(starts):
    inference = starts[0]
    assert inference["error"] < 1e-4
    assert {"conv_transpose2d", "layer_norm"} <= set(inference["ops"])
    assert not [op for op in inference["ops"] if "backward" in op or op in ("rnn", "conv3d", "fft")]


def test_the_user_hears_of_each_wait_and_each_verdict(starts):
    inference = starts[0]
    assert "crashes" not in inference["at_start"] and "when the app first uses them" in inference["at_start"]
    assert "Testing transposed convolution before the app goes on" in inference["stderr"]
    for reason in ("oneDNN crashes", "own kernel gives wrong values"):
        assert reason in inference["stderr"] and reason in inference["policy"]


def test_a_training_step_is_right_and_the_next_start_tests_nothing(starts):
    _, first, second = starts
    assert max(first["error"], second["error"]) < 1e-4
    assert "flash attention gives wrong values" in first["policy"] and second["policy"] == first["policy"]
    assert "Testing" in first["stderr"] and "Testing" not in second["stderr"]
