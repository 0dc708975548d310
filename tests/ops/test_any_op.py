"""The routes and guards of ops outside the families, on real CPU kernels."""

import re
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import opinfo
from support.policies import needs_wrapping, routed_by
from support.reports import CPU, report
from torch.utils._python_dispatch import TorchDispatchMode

from xcompat import decide
from xcompat.calls import Exempt
from xcompat.ops import OPS, private
from xcompat.ops.attention import guards as attention_guards
from xcompat.ops.attention.kernels import Attention
from xcompat.ops.generic_routes import in_pieces
from xcompat.ops.matmul import operation as matmul
from xcompat.ops.operation import operation_for
from xcompat.ops.route import map_tensors
from xcompat.policy.model import Decision

pytestmark = needs_wrapping
aten = torch.ops.aten


@pytest.mark.parametrize(
    "share", [pytest.param(4, marks=pytest.mark.rig), pytest.param(1, marks=pytest.mark.exhaustive)]
)
def test_a_split_along_any_axis_gives_the_whole_result(share):
    split = set()

    class Splitting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name = private.name_of(op)
            operation = operation_for(name, "cpu")
            parsed, operation.exempt = operation.parse(args, kwargs or {}), Exempt()
            if private.computes_nothing(name) or operation.why_incomparable(parsed):
                return op(*args, **kwargs or {})

            def fresh():
                return operation.make(map_tensors(torch.clone, parsed))

            whole = operation.results(parsed, operation.enter(fresh()))
            axes = operation.axes(parsed) if all(map(private.is_plain, opinfo._tensors(args))) else None
            for label, length in axes.lengths.items() if axes else ():
                parts = in_pieces(operation, parsed, axes, label, -(-length // 2), operation.enter)(fresh())
                got, right = (
                    operation.meaningful(parsed, each) for each in (operation.results(parsed, parts), whole)
                )
                if not all(
                    torch.allclose(one, two, equal_nan=True) and one.shape == two.shape
                    for one, two in zip(got, right, strict=True)
                    if two is not None
                ):
                    wrong.append((name, label))
                split.add(name)
            return op(*args, **kwargs or {})

    wrong = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for info, sample in opinfo.samples("cpu", "float64", share, 1):
            with Splitting():
                opinfo._evaluate(info, sample, lambda tensor: tensor)
    assert sorted(set(wrong)) == []
    assert len(split) > 100 / share


@pytest.mark.exhaustive
@pytest.mark.parametrize("names", ["silu|diff|view_as_complex|geqrf|native_batch_norm", ""])
def test_any_op_can_be_routed_in_an_app(names):
    """The worker verifies a route with nothing installed, so it cannot show that one calls itself."""
    policy = replace(decide(report(devices=(CPU,), torch=str(torch.__version__))), guards=())
    reached, routed, wrong = set(), set(), []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            reached.add(private.name_of(op))
            return op(*args, **kwargs or {})

    def evaluate(info, sample):
        torch.manual_seed(0)
        return opinfo._evaluate(info, sample, lambda tensor: tensor)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for info, sample in list(opinfo.samples("cpu", "float32", 1, 1)):
            if re.search("sparse|hash|empty", info.name) or not re.search(names, info.name):
                continue
            with Listing():
                evaluate(info, sample)
            stock = evaluate(info, sample)
            for name in sorted(reached - routed):
                routed.add(name)
                operation = operation_for(name, "cpu")
                if private.computes_nothing(name) or operation.ops[0] in OPS or "empty" in name:
                    continue
                if operation.why_incomparable(()):
                    continue
                decision = Decision("cpu", name, "float32", ("native",), ("float64",), "a test", "learned")
                with routed_by(replace(policy, decisions=(decision,))):
                    found = evaluate(info, sample)
                wrong += (f"{name}: {each:.200}" for each in opinfo._differences(found, stock, {}, 2e-3))
    assert wrong == [] and {"aten::_to_copy", "aten::copy_", "aten::silu_backward"} <= routed


@pytest.mark.parametrize(
    ("op", "tensor", "number"),
    [
        (aten.add.Tensor, torch.ones(3).half(), 1.5),
        (aten.mul.Tensor, torch.full((3,), 1e-3).half(), 1e6),
        (aten.mul.Tensor, torch.ones(3).int(), 0.5),
        (aten.add.Tensor, torch.tensor(1.0).half(), 2),
        (aten.add.Tensor, torch.ones(3).bool(), True),
        (aten.div.Tensor, torch.ones(3).long(), 2),
    ],
)
def test_a_number_in_a_tensors_place_keeps_its_meaning(op, tensor, number):
    operation = operation_for(op.name(), "cpu")
    torch.testing.assert_close(operation.original(tensor, number), op(tensor, number), rtol=0, atol=0)


def test_no_default_of_a_schema_stays_a_number_for_a_dtype_or_layout():
    enumerated = [
        (private.name_of(SimpleNamespace(_schema=schema)), at)
        for schema in torch._C._jit_get_all_schemas()
        for at, each in enumerate(schema.arguments)
        if schema.name.startswith("aten::")
        and re.search("ScalarType|Layout|MemoryFormat", str(each.real_type))
        and each.default_value is not None
    ]
    assert enumerated
    assert [(name, at) for name, at in enumerated if type(private.parameters(name)[at].default) is int] == []


def _eights(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def _channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (
            "aten::avg_pool2d_backward",
            lambda: (*_channels_last(4, 4, 6, 6).chunk(2), [3, 3], [1, 1], [1, 1], False, True, None),
        ),
        ("aten::_adaptive_avg_pool2d", lambda: (torch.randn(1, 1, 1, 90_000), [1, 30_001])),
        ("aten::adaptive_max_pool2d", lambda: (torch.randn(1, 1, 1, 90_000), [1, 30_001])),
        ("aten::reflection_pad1d", lambda: (torch.randn(70_000, 1, 4), [1, 2])),
        (
            "aten::reflection_pad2d_backward",
            lambda: (torch.randn(1, 70_000, 4, 4), torch.randn(1, 70_000, 2, 2), [1] * 4),
        ),
        ("aten::_upsample_bilinear2d_aa", lambda: (torch.randn(1, 1, 941, 941), [10, 10], False)),
        (
            "aten::_upsample_bicubic2d_aa_backward",
            lambda: (torch.randn(1, 1, 4, 4), [4, 4], [1, 1, 600, 600], False),
        ),
        ("aten::_int_mm", lambda: (_eights(32, 3000), _eights(3000, 8))),
        ("aten::mm", lambda: (torch.randn(matmul.TALLEST + 5, 2), torch.randn(2, 3))),
        ("aten::addmm", lambda: (torch.randn(3), torch.randn(matmul.TALLEST + 5, 2), torch.randn(2, 3))),
    ],
)
def test_a_guard_picks_its_call_and_keeps_the_result(function, make):
    operation = operation_for(function, "cpu")
    args, (guard,) = operation.parse(make(), {}), operation.guards
    assert guard.applies(args)
    got = (
        guard.remedy(args, operation.stock)
        if callable(guard.remedy)
        else operation.run(guard.remedy, args, "native")
    )
    torch.testing.assert_close(got, operation.stock(args))


def test_an_fp8_product_is_made_of_float32_ones():
    left, right = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((16, 32), (32, 16)))
    scales, bias = (torch.rand(16, 1), torch.rand(1, 16)), torch.randn(16)
    operation = operation_for("aten::_scaled_mm", "cpu")
    args, (guard,) = operation.parse((left, right, *scales, bias, None, torch.float32), {}), operation.guards
    assert guard.applies(args)
    torch.testing.assert_close(
        guard.remedy(args, None), (left.float() * scales[0]) @ (right.float() * scales[1]) + bias
    )


@pytest.mark.parametrize("numbers", [range(3, 100, 2), range(50, -50, -3)])
def test_a_long_range_is_made_in_stretches(monkeypatch, numbers):
    monkeypatch.setattr("xcompat.ops.any_op.operation.INDEX_LIMIT", 10)
    operation = operation_for("aten::arange.start_out", "cpu")
    args, (guard,) = (numbers.start, numbers.stop, numbers.step, torch.empty(0).long()), operation.guards
    assert guard.applies(args) and guard.remedy(args, operation.stock).tolist() == list(numbers)


def test_a_huge_mask_is_taken_in_rows(monkeypatch):
    monkeypatch.setattr(attention_guards, "INDEX_LIMIT", 500)
    guard = next(each for each in attention_guards.GUARDS if each.id == "attention-mask-limit")
    operation, pieces = operation_for("aten::scaled_dot_product_attention", "cpu"), []
    call = operation.parse((*torch.randn(3, 2, 2, 20, 8), torch.randn(2, 1, 20, 20)), {})

    def run(piece: Attention):
        pieces.append(guard.applies(piece))
        return operation.stock(piece)

    assert guard.applies(call)
    torch.testing.assert_close(guard.remedy(call, run), operation.stock(call))
    assert len(pieces) > 1 and not any(pieces)
