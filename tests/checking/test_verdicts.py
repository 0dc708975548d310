"""Healthy kernels, in this process: what is no fault, and whose fault it is instead."""

import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import opinfo
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import xcompat
from xcompat.checking.outcome import merged
from xcompat.ops.comparison import compare
from xcompat.ops.operation import operation_for
from xcompat.store import routes as stored

pytestmark = pytest.mark.usefixtures("configured")


def troubles(result):
    return [each.message for each in result.findings] + [
        each for each in result.unchecked if "failed" in each
    ]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
@pytest.mark.parametrize(("share", "most"), [(7, 1), pytest.param(1, 1, marks=pytest.mark.exhaustive)])
def test_torchs_own_samples_raise_no_alarm(dtype, share, most):
    alarms, compared = opinfo.alarms("cpu", dtype, share, most)
    # The CPU rounds the grid's coordinates to bfloat16, and is truly off by a tenth.
    assert [
        each for each in alarms if not (dtype == "bfloat16" and "grid_sampler" in each)
    ] == [] and compared > 40


def test_awkward_but_right_code_raises_no_alarm_and_keeps_its_results():
    class Awkward(nn.Module):
        def forward(self, x):
            torch.full((4096,), torch.nan).sum()  # Its memory is handed out again below.
            unwritten = torch.empty(4096).half()
            unwritten[:64] = x[0]
            masked = x.masked_fill(x < 0, -torch.inf).softmax(-1)
            ties = x.round().topk(5).values.sum() + x.round().sort().values[:, 0] + x.round().argmax(-1).ge(0)
            noise = nn.functional.dropout(torch.randn_like(x), 0.5)
            y = x.clone().add_(x).mul_(2)
            y.add_(y)
            wrapped = (TwoTensor(x, x) * 2).a
            conjugate = (torch.complex(x, y).conj() * 2).imag
            again = checkpoint(torch.sin, x, use_reentrant=False)
            return masked + ties[:, None] + noise + y + wrapped + conjugate + again + unwritten[:64]

    def step():
        torch.manual_seed(0)
        x = torch.randn(32, 64, requires_grad=True)
        y = Awkward()(x)
        return y, *torch.autograd.grad(y.square().sum(), x)

    plain = step()
    with xcompat.check() as result:
        checked = step()
    assert troubles(result) == [] and result.compared > 20
    assert all(map(torch.equal, plain, checked))
    assert "randn" in " ".join(result.unchecked["its result is random"]) and "is random" in result.summary()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_number_is_compared_in_the_tensors_own_precision(dtype):
    x = torch.full((64,), 0.1, dtype=dtype)
    with xcompat.check() as result:
        found = x == 0.1, ~(x != 0.1), x <= 0.1, x >= 0.1, x == torch.tensor(0.1, dtype=torch.float64)
    assert troubles(result) == [] and all(each.all() for each in found)


def test_factories_whose_schema_has_a_dtype_give_stocks_values():
    def made():
        torch.manual_seed(0)
        return [torch.randint(3, 90, (2, 12)), torch.randperm(9), torch.tril_indices(3, 3)]

    with xcompat.check() as result:
        checked = made()
    assert troubles(result) == []
    torch.testing.assert_close(checked, made())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "program",
    [
        lambda x: nn.LazyLinear(2)(x),
        lambda x: torch.export.export(nn.Linear(96, 3), (x,)).module()(x + 1),
        lambda x: torch.jit.trace(nn.Conv2d(4, 3, 3), x)(x + 1),
        lambda x: torch.jit.trace(lambda y: y.sin() * 2, x)(x + 1),
        lambda x: nn.functional.interpolate(x, 152, mode="nearest-exact"),
        lambda x: nn.functional.interpolate(x[..., :2, :2], 82),
        lambda x: x.bfloat16() * 9 % 0.3,
        lambda x: torch.arange(5, out=torch.empty(5)) + torch.randperm(5, out=torch.empty(5)),
    ],
    ids=["lazy", "export", "trace", "traced constant", "nearest-exact", "nearest", "remainder", "out"],
)
def test_a_healthy_program_keeps_its_result(program):
    def made():
        torch.manual_seed(0)
        return program(torch.randn(1, 4, 96, 96))

    with xcompat.check() as result:
        checked = made()
    assert troubles(result) == [] and torch.equal(checked, made())


@pytest.mark.parametrize("side", [16, 96, 128])
def test_nearest_resizing_that_is_off_by_a_pixel_is_wrong(side):
    operation = operation_for("aten::upsample_nearest2d.vec", "cpu")
    image = torch.randn(1, 2, 32, 32)
    shifted = torch.ops.aten.upsample_nearest2d(image, [side, side], *[side / 32 * 1.000001] * 2)
    assert compare(operation, (image, [side, side], None), [shifted]).verdict == "wrong"


@pytest.mark.parametrize(
    ("value", "result", "verdict"),
    [(3e4, torch.inf, "overflow"), (3e4, torch.nan, "wrong"), (3, torch.inf, "wrong")],
)
def test_infinity_near_the_limit_is_an_overflow(value, result, verdict):
    terms = torch.tensor([value, value, value, -value, -value]).half()
    found = compare(operation_for("aten::sum", "cpu"), (terms, None), [torch.tensor(result).half()])
    assert found.verdict == verdict


def test_a_new_scale_factor_is_compared(monkeypatch):
    monkeypatch.setattr("xcompat.checking.checker._SPARE_SECONDS", -1000)
    image = torch.randn(1, 1, 4, 4)
    with xcompat.check() as result:
        for factor in (2.0, 2.0, 2.0, 4.0, 4.0):
            nn.functional.interpolate(image, scale_factor=factor)
    assert result.compared == 2


def test_a_slip_in_reading_a_call_leaves_it_to_torch(monkeypatch):
    monkeypatch.setattr("xcompat.ops.any_op.base.AnyOp.lead", lambda *_: 1 / 0)
    with xcompat.check() as result:
        assert torch.ones(2).add(1).tolist() == [2, 2]
    assert troubles(result) == ["the check failed (division by zero)"]


def test_a_compiled_region_raises_no_alarm():
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU()), torch.randn(1, 3, 16, 16)
    with xcompat.check() as result, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        got = torch.compile(model, backend="aot_eager")(x)
    assert troubles(result) == [] and torch.allclose(got, model(x))


def test_the_apps_own_mistakes_keep_their_errors():
    with xcompat.check() as result:
        for mistake in (
            lambda: torch.ones(2, 3) @ torch.ones(2, 3),
            lambda: torch.ones(2, 2) @ torch.ones(2, 2).half(),
            lambda: torch.ones(2).half().masked_fill(torch.ones(2).bool(), -1e9),
            lambda: torch.ones(2).gather(0, torch.tensor([5])),
            lambda: torch.linalg.inv(torch.eye(2).half()),
        ):
            with pytest.raises(RuntimeError):
                mistake()
    assert troubles(result) == []


class AutoencoderKL(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
        for layer in self.layers[:2]:
            nn.init.constant_(layer.weight, gain)

    def forward(self, x):
        return self.layers(x)


def test_an_overflow_names_the_first_module_and_the_apps_switch(monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy", types.ModuleType("comfy"))
    with xcompat.check() as result:
        assert AutoencoderKL(100).half()(torch.ones(4, 8).half()).isnan().all()
    ((kind, module, message),) = ((each.kind, each.module, each.message) for each in result.findings)
    assert (kind, module) == ("overflow", "AutoencoderKL.layers.1") and "--fp32-vae" in message
    assert stored.learned() == []


def test_an_overflow_is_found_in_a_late_call_too():
    model = AutoencoderKL(10).half()
    with xcompat.check() as result, torch.no_grad():
        for size in [1.0] * 300 + [100.0]:
            model(torch.full((4, 8), size).half())
    assert [(each.kind, each.module) for each in result.findings] == [("overflow", "AutoencoderKL.layers.1")]


@pytest.mark.parametrize(
    "last_step",
    [lambda x: x.softmax(-1), lambda x: x - x, nn.LayerNorm(4).half()],
    ids=["softmax", "difference", "module"],
)
@pytest.mark.parametrize(
    ("overflow", "op"),
    [(lambda x: x.half() @ x.half().T, "matrix product"), (lambda x: (x * x).half(), "to_copy")],
    ids=["product", "cast"],
)
def test_the_summary_traces_nan_that_reaches_no_other_module(overflow, op, last_step):
    with xcompat.check() as result, torch.no_grad():
        infinite = overflow(torch.full((4, 4), 300.0))
        assert "NaN" not in result.summary()
        assert last_step(infinite).isnan().all()
    summary = merged([result]).summary()
    assert result.findings == [] and f"operation {op} " in summary and "too large for float16" in summary


def test_nan_from_an_overflow_inside_one_call_is_traced_to_it():
    huge = torch.linspace(-1e25, 1e25, 32).reshape(4, 8)
    with xcompat.check() as result:
        nn.Tanh()(nn.functional.layer_norm(huge, (8,)))
    assert [(each.kind, each.op) for each in result.findings] == [("overflow", "layer_norm")]


def test_nan_that_the_app_clears_is_no_finding_and_hides_none():
    x, model = torch.tensor([-100.0, 0, 100]), AutoencoderKL(1)
    model.layers[1].weight.data[0, 0] = torch.nan
    with xcompat.check() as result:
        assert torch.where(x >= 0, 1 / (1 + (-x).exp()), x.exp() / (1 + x.exp())).isfinite().all()
        assert result.findings == []
        model(torch.ones(4, 8))
    assert [(each.kind, each.module) for each in result.findings] == [("bad input", "AutoencoderKL.layers.1")]


def test_a_step_that_the_scaler_skips_is_no_finding():
    weight = nn.Parameter(torch.ones(4))
    weight.grad = torch.full((4,), torch.inf)
    with xcompat.check() as result:
        assert torch.tensor([-1e9, 1e9]).half().isinf().all()
        nn.utils.clip_grad_norm_([weight], 1.0)
    assert weight.grad.isnan().all() and result.findings == []


@pytest.mark.parametrize("in_weights", [False, True])
def test_bad_input_is_not_blamed_on_a_kernel(in_weights):
    model, x = AutoencoderKL(1), torch.ones(4, 8)
    (model.layers[1].weight.data if in_weights else x)[0, 0] = torch.nan
    with xcompat.check() as result:
        model(x)
    (finding,) = result.findings
    assert (finding.kind, finding.module) == ("bad input", f"AutoencoderKL.layers.{int(in_weights)}")
    assert ("in its weights" in finding.message, stored.learned()) == (in_weights, [])


def test_nan_that_is_made_outside_any_module_is_traced_to_its_op():
    zeros = torch.zeros(4, 8)
    with xcompat.check() as result:
        AutoencoderKL(1)(zeros / zeros.norm())
    (finding,) = result.findings
    assert finding.op == "aten::div.Tensor" and "is the first to give NaN" in finding.message


def test_threads_are_seen_whenever_they_began():
    model, x = nn.Tanh(), torch.ones(3)
    with ThreadPoolExecutor(1) as earlier:
        earlier.submit(int).result()
        with xcompat.check() as result:
            earlier.submit(model, x).result()
            assert result.calls == 1
            later = threading.Thread(target=torch.cos, args=[x])
            later.start()
            later.join()
        earlier.submit(model, x).result()
        assert (result.calls, earlier.submit(torch._C._len_torch_dispatch_stack).result()) == (2, 0)
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize("lengths", [[5, 5], [5, 3]], ids=str)
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_under_autocast_raises_no_alarm(layer, lengths):
    torch.manual_seed(0)
    model, packed = layer(8, 12), nn.utils.rnn.pack_padded_sequence(torch.randn(5, 2, 8), lengths)
    with xcompat.check() as result, torch.no_grad(), torch.autocast("cpu"):
        model(packed)
    assert troubles(result) == [] and result.compared
