"""The apps' attention packages. These are stand-ins on the CPU; tests/gpu has the real ones."""

import importlib
import math
import sys

import pytest
import torch
from support.policies import randn
from support.reports import CPU, plant, report

import xcompat
from xcompat.ops.attention.packages import PACKAGES
from xcompat.process import child

STAND_IN = """
import os, torch
calls = []
{on_import}
def {function}(q, k, v, **options):
    calls.append(q)
    q, k, v = (each.transpose(1, {axis}) for each in (q, k, v))
    output = ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, {axis})
    {on_call}
    return output
"""
Q, K, V = (randn(2, 6, 5 + extra, 8)[:, :, :5] for extra in range(3))


def right(q, k, v, mask=0.0, scale=8**-0.5):
    """For (batch, heads, length, head size)."""
    return (q @ k.mT * scale + mask).softmax(-1) @ v


def inside(*operands):
    return [each.transpose(1, 2) for each in operands]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Installs a stand-in, configures xcompat, and imports the stand-in."""
    plant(report(devices=(CPU,)))
    monkeypatch.syspath_prepend(tmp_path)
    configured = []

    def install(name, on_import="", on_call=""):
        file = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
        file.parent.mkdir(exist_ok=True)
        facts = {"function": PACKAGES[name].function, "axis": 1 + PACKAGES[name].heads_inside}
        file.write_text(STAND_IN.format(on_import=on_import, on_call=on_call, **facts))
        importlib.invalidate_caches()
        configured.append(xcompat.configure(quiet=True, strict=True))
        return importlib.import_module(name)

    yield install
    configured[0].undo()
    for name in (*PACKAGES, "xformers"):
        sys.modules.pop(name, None)


def test_a_package_that_is_right_keeps_its_calls(package, capsys):
    module = package("xformers.ops")
    module.memory_efficient_attention(Q, K, V)
    assert len(module.calls) == 1
    assert capsys.readouterr().err == ""


def test_wrong_values_go_to_torch_and_the_verdict_is_kept(package, capsys, monkeypatch):
    module = package("sageattention", on_call="output[:, :, 256:] = 0")
    attend = module.sageattn
    for _ in range(2):
        torch.testing.assert_close(attend(Q, K, V), right(Q, K, V))
    (line,) = capsys.readouterr().err.splitlines()
    assert "SageAttention gives wrong values here" in line
    assert "float32 calls with head size 8 now use torch's attention" in line
    assert module.calls == []

    xcompat.configure().undo()
    assert module.sageattn is attend.__wrapped__
    monkeypatch.setattr(child.Child, "__init__", lambda *_: pytest.fail("a child was started"))
    again = xcompat.configure(quiet=True, strict=True)
    compiled = torch.compile(lambda: attend(Q, K, V), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(), right(Q, K, V))
    assert module.calls == []
    with pytest.warns(xcompat.XcompatWarning, match="stays on SageAttention"):
        attend(Q, K, V, return_lse=True)
    again.undo()


def test_a_package_that_aborts_does_not_take_the_app_with_it(package, capsys):
    module = package("flash_attn", on_call="os.abort()")
    torch.testing.assert_close(module.flash_attn_func(*inside(Q, K, V)), *inside(right(Q, K, V)))
    assert "flash-attn crashes here" in capsys.readouterr().err


class LowerTriangularMask:
    pass


BIAS, HIDDEN = randn(2, 6, 5, 5), torch.full((5, 5), -math.inf).triu(1)
CALLS = {
    "sage, NHD": (
        "sageattention",
        lambda f: inside(f(*inside(Q, K, V), "NHD", True))[0],
        right(Q, K, V, HIDDEN),
    ),
    "sage, mask": (
        "sageattention",
        lambda f: f(Q, K, V, attn_mask=BIAS, sm_scale=1),
        right(Q, K, V, BIAS, 1),
    ),
    "sage, groups": (
        "sageattention",
        lambda f: f(Q, K[:, :2], V[:, :2], smooth_k=False),
        right(Q, K[:, [0, 0, 0, 1, 1, 1]], V[:, [0, 0, 0, 1, 1, 1]]),
    ),
    "flash, last queries": (
        "flash_attn",
        lambda f: inside(f(*inside(Q[:, :, 3:], K, V), causal=True))[0],
        right(Q, K, V, HIDDEN)[:, :, 3:],
    ),
    "xformers, 3D": (
        "xformers.ops",
        lambda f: f(Q[0], K[0], V[0], BIAS[0], op=None),
        right(Q, K, V, BIAS)[0],
    ),
    "xformers, causal": (
        "xformers.ops",
        lambda f: inside(f(*inside(Q, K, V), LowerTriangularMask(), scale=0.5))[0],
        right(Q, K, V, HIDDEN, 0.5),
    ),
}


@pytest.mark.parametrize(("name", "call", "expected"), CALLS.values(), ids=CALLS)
def test_a_call_means_the_same_on_torch(name, call, expected):
    torch.testing.assert_close(call(PACKAGES[name].on_torch), expected)


def test_options_that_torch_lacks_are_not_dropped():
    assert PACKAGES["flash_attn"].on_torch(Q, K, V, window_size=(2, 0)) is None
    assert PACKAGES["xformers.ops"].on_torch(Q, K, V, object()) is None
