"""What stock torch gives, xcompat gives too: at the edges of each op, in export, and when our own code slips."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.faults import CONV, FLASH
from support.policies import installed, needs_wrapping, randn, rerouted, routed_by, spied
from support.reports import CPU, report

from xcompat import XcompatWarning, decide
from xcompat.ops import QUIRKS, private
from xcompat.ops.attention import kernels
from xcompat.ops.convolution import fast_path
from xcompat.ops.convolution.operation import Convolution
from xcompat.ops.operation import Guard, operation_for
from xcompat.policy.model import Decision
from xcompat.policy.settings import from_arguments

pytestmark = needs_wrapping
GUARDS = [quirk.id for quirk in QUIRKS]
NO_FLASH = [rerouted(op, "flash", "chunked", "math") for op in ("sdpa", "sdpa_backward")]
NAN = torch.full((3, 3), math.nan)


def outcome(call):
    try:
        return call()
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.addmm(randn(3), NAN, NAN, alpha=0),
        lambda: torch.addmm(NAN, randn(3, 3), randn(3, 3), beta=0),
        lambda: torch.addmm(NAN, NAN, NAN, beta=0, alpha=0),
        lambda: torch.addmm(randn(2), randn(3, 3), randn(3, 3), beta=0),
        lambda: torch.addmm(randn(1, 3, 3), randn(3, 3), randn(3, 3), beta=0),
        lambda: torch.addmm(randn(3), randn(3, 2), randn(3, 3), alpha=0),
        lambda: tuple(torch.topk(randn(5) > 0, 2)),
        lambda: tuple(torch.topk(randn(5) * 1j, 2)),
    ],
)
def test_edges_of_products_and_selections(call):
    expected = outcome(call)
    with installed(rerouted("linear", "blas", "matmul"), rerouted("topk", "native", "decomposed")):
        found = outcome(call)
    assert found == expected if isinstance(expected, str) else torch.allclose(found, expected)


@pytest.mark.parametrize("route", ["forward_conv", "matmul"])
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), [(3, 2, 1), (4, 2, 1), (3, 4, 1), (3, 2, 3), (2, 2, 2)]
)
def test_one_infinity_spoils_only_the_outputs_that_it_reaches(route, kernel, stride, dilation):
    image, weight = randn(2, 2, 6, 6), randn(2, 4, kernel, kernel)
    image[0, 0, 3, 3] = math.inf
    with installed(rerouted("conv_transpose2d", "onednn", route)):
        output = F.conv_transpose2d(image, weight, stride=stride, dilation=dilation)
    assert (output.isinf().sum(), output.isnan().sum()) == (4 * kernel**2, 0)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 1, 3, 2), (1, 0, 2, 3)])
@pytest.mark.parametrize("norm", [torch.nn.GroupNorm(2, 4), torch.nn.BatchNorm2d(4)], ids=["group", "batch"])
def test_a_decomposed_norm_has_stocks_strides(order, norm):
    image = randn(2, 4, 5, 6).permute(order).contiguous().movedim((0, 1, 2, 3), order)
    expected = norm(image)
    with installed(*(rerouted(f"{op}_norm_backward", "native", "decomposed") for op in ("group", "batch"))):
        torch.testing.assert_close(norm(image), expected, check_stride=True)


class Attend(torch.nn.Module):
    def forward(self, tokens):
        return F.scaled_dot_product_attention(tokens, tokens, tokens)


def ops_in(program):
    return [str(node.target) for node in program.graph.nodes]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decisions", [[], NO_FLASH], ids=["healthy", "rerouted"])
@pytest.mark.parametrize("fast", [False, True])
def test_export_gives_stocks_program(decisions, fast):
    def programs():
        for size in (torch.export.Dim("batch"), torch.export.Dim.AUTO):
            program = torch.export.export(Attend(), (randn(2, 2, 8, 8),), dynamic_shapes=({0: size},))
            assert program.module()(randn(100, 2, 8, 8)).shape == (100, 2, 8, 8)
            yield ops_in(program), str(list(program.range_constraints.values()))
        yield ops_in(program.run_decompositions()), ops_in(program.run_decompositions({}))

    expected = list(programs())
    with installed(*decisions, guards=GUARDS, fast=fast):
        assert list(programs()) == expected


def test_routes_go_in_beside_another_packages_rule_for_export():
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    query = randn(2, 2, 8, 8)
    with torch.library._scoped_library("aten", "FRAGMENT") as theirs:
        torch.library.register_torch_dispatch(
            "aten::scaled_dot_product_attention", FunctionalTensorMode, slip, lib=theirs
        )
        with spied(FLASH) as seen, installed(*NO_FLASH):
            F.scaled_dot_product_attention(query, query, query)
    assert seen == []


@pytest.mark.parametrize("fast", [False, True])
def test_a_call_that_the_users_route_refuses_keeps_off_a_faulty_kernel(fast):
    setting = Decision("cpu", "conv2d", "float32", ("onednn", "native"), ("float32", "onednn"), "", "user")
    learned = rerouted("conv2d", "onednn", "native", source="learned")
    operands = randn(2, 4, 8, 8), randn(4, 4, 3, 3)
    expected = F.conv2d(*operands)
    with spied(CONV) as seen, installed([setting], learned, fast=fast):
        torch.testing.assert_close([F.conv2d(*operands) for _ in range(3)], [expected] * 3)
    assert seen == []


@pytest.mark.parametrize(
    ("faults", "causal"),
    [
        ({"sdpa flash": "wrong"}, True),
        ({"sdpa flash": "crash", "sdpa math": "wrong", "sdpa chunked": "wrong"}, False),
    ],
)
def test_a_route_behind_the_users_takes_just_the_kinds_of_call_that_it_gets_right(faults, causal):
    found = report(faults, (CPU,))  # Synthetic: what is wrong is so only for causal calls.
    results = (replace(each, only=("causal calls",) * (each.status == "wrong")) for each in found.results)
    policy = decide(replace(found, results=tuple(results)), from_arguments(routes={"sdpa": "float32"}))
    heads = [randn(2, 2, 8, 8)] * 3  # The user's route takes only half precision.
    expected = F.scaled_dot_product_attention(*heads, is_causal=causal)
    with spied(FLASH) as seen, routed_by(policy):
        torch.testing.assert_close(F.scaled_dot_product_attention(*heads, is_causal=causal), expected)
    assert seen == []


@pytest.mark.parametrize("route", ["chunked", "math"])
def test_a_frozen_models_attention_takes_a_parameter_in_place(route):
    heads, offset = randn(2, 5, 3, 8).transpose(1, 2), torch.ones(8, requires_grad=True)
    with installed(rerouted("sdpa", "flash", route)), torch.no_grad():
        features = F.scaled_dot_product_attention(heads, heads, heads)
    features.add_(offset).sum().backward()
    assert offset.grad.tolist() == [30] * 8
    assert features.stride() == heads.stride()


def slip(*_):
    raise NameError("name 'tensr' is not defined")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("guards", (Guard("conv-index-limit", slip),)),
        ("is_valid", slip),
        ("describe", slip),
        ("taken", lambda *_: None.name),
    ],
)
def test_a_slip_of_ours_warns_and_lifts_no_ban(name, value, monkeypatch):
    operands = randn(2, 4, 8, 8), randn(4, 4, 3, 3)
    expected = F.conv2d(*operands)
    monkeypatch.setattr(Convolution, name, value)
    with (
        spied(CONV) as seen,
        installed(rerouted("conv2d", "onednn", "native", "matmul"), guards=GUARDS),
        pytest.warns(XcompatWarning, match="Please report"),
    ):
        torch.testing.assert_close(F.conv2d(*operands), expected)
    assert seen == []


def test_a_route_that_slips_gives_way_to_the_next(monkeypatch):
    tokens = randn(1, 2, 4, 8)
    expected = Attend()(tokens)
    monkeypatch.setattr(kernels, "_weights", slip)
    with spied(FLASH) as seen, installed(*NO_FLASH), pytest.warns(XcompatWarning, match="tensr"):
        torch.testing.assert_close(Attend()(tokens), expected)
    assert seen == []


@pytest.mark.parametrize("error", [TypeError, RuntimeError, AttributeError])
def test_a_fast_path_steps_aside_when_torchs_private_functions_change(error, monkeypatch):
    def changed(*_, **__):
        raise error("not in this torch")

    def run():
        return Attend()(F.conv2d(randn(2, 4, 8, 8), randn(4, 4, 1, 1)))

    expected = run()
    monkeypatch.setattr(private, "attention_kernel", lambda _: changed)
    monkeypatch.setattr(fast_path, "convolve", changed)
    with installed(fast=True):
        for _ in range(3):
            torch.testing.assert_close(run(), expected, atol=0, rtol=0)


def test_routes_hold_where_a_fast_path_cannot_be_installed(monkeypatch):
    monkeypatch.delattr(torch.compiler, "is_dynamo_compiling")
    with spied(FLASH) as seen, installed(*NO_FLASH, fast=True):
        Attend()(randn(1, 2, 4, 8))
    assert seen == []


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 2, 3, 8, 8), (8, 8)])
@pytest.mark.parametrize("decisions", [[], NO_FLASH], ids=["healthy", "rerouted"])
def test_attention_of_any_rank(shape, decisions):
    for tokens in (randn(*shape), randn(*shape).transpose(0, -2).contiguous().transpose(0, -2)):
        expected = Attend()(tokens)
        with installed(*decisions, fast=True, guards=GUARDS), torch.no_grad():
            for _ in range(3):
                torch.testing.assert_close(Attend()(tokens), expected, check_stride=True)


def test_a_route_says_why_it_cannot_take_a_call():
    operation = operation_for("aten::scaled_dot_product_attention", "cpu")
    call = kernels.Attention(randn(2, 4, 8), randn(2, 4, 8), randn(2, 4, 16))
    assert operation.objections("flash", call, "math") == [
        "the operands are not 4D with one batch size, or are empty",
        "the value has another head size",
    ]
    assert operation.objections("chunked", call, "math") == []
