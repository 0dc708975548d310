"""`check` on a real card, whose own kernels an interposer breaks."""

import json
import sys

import pytest
from support import image_app, opinfo

pytestmark = pytest.mark.gpu


def app(rig, stack, command, *arguments):
    return rig.python(stack, "-m", "xcompat", command, "--", sys.executable, image_app.__file__, *arguments)


@pytest.mark.parametrize(
    ("kernel", "how", "op"),
    [
        ("silu_kernel", "skip", "silu"),
        ("GeluCUDAKernelImpl", "error", "gelu"),
        ("tanh_backward", "skip", "tanh_backward"),
        ("avg_pool2d_out", "skip", "avg_pool2d"),
        ("reflection_pad2d_out", "abort", "reflection_pad2d"),
        ("softmax_warp_forward", "large", "softmax"),
        ("CatArrayBatchedCopy", "skip", "cat"),
        ("leaky_relu_kernel", "large", "leaky_relu_"),
    ],
)
def test_a_broken_kernel_is_named_and_avoided(rig, kernel, how, op):
    stack = f"kernel:{kernel}={how}"
    checked = app(rig, stack, "check", "train", 416 if how == "large" else 24)
    assert f"operation {op} " in checked.stderr or f"aten::{op} " in checked.stderr
    assert checked.stdout == ("" if how == "abort" else "right\n")
    assert app(rig, stack, "run", "train", 16, 448 if how == "large" else 40).stdout == "right\n" * 2


def test_a_layer_norm_that_fails_on_many_rows_can_borrow_group_norms_kernel(rig):
    stack = "kernel:vectorized_layer_norm_kernel=large"
    assert app(rig, stack, "check", 256).stdout == "right\n"
    assert '"group_norm"' in rig.python(stack, "-m", "xcompat", "learned", "--json").stdout
    assert app(rig, stack, "run", 16, 320).stdout == "right\n" * 2


@pytest.mark.whole_card
def test_the_reported_calls(rig):
    assert rig.failures("healthy", "xcompat", "reported_calls") == {}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["sdxl", "flux", "wan"])
def test_no_false_alarm_on_a_large_model(rig, name, dtype):
    pytest.importorskip("diffusers")
    result = json.loads(rig.python("healthy", "architectures.py", name, dtype).stdout)
    assert (result["findings"], result["unchecked"]) == ([], {}) and result["compared"] > 50


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_torchs_own_samples_raise_no_alarm(dtype):
    alarms, compared = opinfo.alarms("cuda", dtype, 4, 2)
    assert alarms == [] and compared > 200
