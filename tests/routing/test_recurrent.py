"""Recurrent layers, which are routed above autocast and may be packed. The faults are synthetic."""

from dataclasses import replace

import pytest
import torch
from support.policies import (
    cpu_policy,
    installed,
    needs_wrapping,
    profiled,
    randn,
    rerouted,
    routed_by,
    spied,
)
from support.reports import CPU, report
from torch import nn

import xcompat
from xcompat.ops import QUIRKS, private
from xcompat.ops.operation import operation_for
from xcompat.ops.route import tensors_in
from xcompat.policy.decide import decide
from xcompat.policy.settings import from_arguments
from xcompat.routing.on_demand import GrowingRules

pytestmark = needs_wrapping
LIBRARY, CELLS = "aten::mkldnn_rnn_layer", "aten::lstm_cell"
BAD_LIBRARY, BAD_CELLS = {"rnn onednn bfloat16": "wrong"}, {"rnn stepwise bfloat16": "wrong"}


def reached_under_autocast():
    """Which of the two kernels ran. On a processor where oneDNN refuses bfloat16, the call ends at that."""
    refuses = not private.onednn_supports(torch.bfloat16)
    with torch.autograd.profiler.profile() as profile, torch.no_grad(), torch.autocast("cpu"):
        try:
            nn.LSTM(8, 8)(randn(5, 2, 8))
        except RuntimeError:
            if not refuses:
                raise
    names = [event.name for event in profile.function_events if event.name in (LIBRARY, CELLS)]
    return {LIBRARY} if refuses and names[0] == LIBRARY else set(names)


def with_stepwise_spared(found, device, dtype="bfloat16"):
    subject = device, "rnn", dtype
    own = tuple(each for each in found.results if each.subject != (*subject, "stepwise"))
    return replace(found, results=own, spared=(subject,))


@pytest.mark.parametrize(
    ("statuses", "routes", "expected"),
    [
        (BAD_CELLS, {"rnn": "native"}, LIBRARY),
        (BAD_CELLS, {"rnn fp32": "stepwise"}, LIBRARY),
        (BAD_CELLS | {"rnn * float32": "wrong"}, {}, LIBRARY),
        (BAD_LIBRARY, {"rnn fp32": "library"}, CELLS),
        (BAD_LIBRARY, {"rnn fp32": "stock"}, CELLS),
        (BAD_LIBRARY, {"rnn": "library"}, LIBRARY),
        (BAD_LIBRARY | {"rnn native float32": "wrong"}, {}, CELLS),
        ({"rnn native bfloat16": "wrong"}, {"rnn fp32": "stepwise"}, CELLS),
        ({"rnn onednn float32": "wrong"}, {"rnn bf16": "stock"}, CELLS),
        ({}, {"rnn fp32": "stepwise", "rnn bf16": "stock"}, LIBRARY),
        ({"rnn * bfloat16": "wrong"}, {"rnn fp32": "stepwise"}, LIBRARY),
        ({}, {"rnn fp32": "library", "rnn bf16": "stepwise"}, CELLS),
        ({}, {"rnn fp32": "stepwise", "rnn bf16": "library"}, LIBRARY),
    ],
    ids=str,
)
def test_one_dtypes_rule_lifts_no_ban_of_another(statuses, routes, expected):
    with routed_by(decide(report(statuses, devices=(CPU,)), from_arguments(routes=routes))):
        assert reached_under_autocast() == {expected}


@pytest.mark.parametrize("route", ["stock", "library", "native"])
@pytest.mark.parametrize("spared", [False, True])
def test_no_setting_for_bfloat16_lifts_a_gpus_ban_in_float16(route, spared):
    found, settings = report({"rnn cudnn float16": "wrong"}), from_arguments(routes={"rnn bf16": route})
    at_first = with_stepwise_spared(found, "cuda:0") if spared else found
    rules = GrowingRules(decide(at_first, settings), lambda need: decide(found, settings))
    rule = rules.rule_across("cuda:0", "rnn", ["bfloat16", "float16", "float32"], None)
    assert (rule.banned, rule.routes) == ({"cudnn"}, ("native", "stepwise"))


@pytest.mark.parametrize("routes", [{}, {"rnn bf16": "stock"}, {"rnn bf16": "native"}], ids=str)
def test_a_gpus_ban_in_float16_has_last_resorts_where_stepwise_fails(routes):
    found = report({"rnn cudnn float16": "wrong"} | BAD_CELLS)
    rules = GrowingRules(decide(found, from_arguments(routes=routes)))
    rule = rules.rule_across("cuda:0", "rnn", ["bfloat16", "float16", "float32"], None)
    assert (rule.banned, rule.routes) == ({"cudnn"}, ("native", "float32", "cpu"))


@pytest.mark.parametrize("routes", [{}, {"rnn": "native"}], ids=str)
@pytest.mark.parametrize("wrong", [["*"], ["cudnn", "stepwise"]], ids=str)
def test_float32_is_no_last_resort_where_it_leads_to_a_banned_kernel(wrong, routes):
    found = report(BAD_CELLS | {f"rnn {route} float32": "wrong" for route in wrong})
    rules = GrowingRules(decide(found, from_arguments(routes=routes)))
    offered = rules.rule_across("cuda:0", "rnn", ["bfloat16", "float16", "float32"], None).routes
    assert "float32" not in offered and "cpu" in offered


@pytest.mark.parametrize(
    ("route", "status", "asks", "expected"),
    [("native", "ok", 1, CELLS), ("native", "wrong", 1, LIBRARY), ("stepwise", "wrong", 0, CELLS)],
)
def test_a_route_that_stands_in_for_the_users_is_tested_first(route, status, asks, expected):
    found = report({"rnn stepwise float32": status}, devices=(CPU,))
    settings, needs = from_arguments(routes={"rnn": route}), []
    at_first = decide(with_stepwise_spared(found, "cpu", "float32"), settings)
    with routed_by(at_first, examine=lambda need: needs.append(need) or decide(found, settings)):
        _, kernels = profiled(nn.LSTM(8, 8).requires_grad_(False), randn(5, 2, 8))
    assert ({LIBRARY, CELLS}.intersection(kernels), len(needs)) == ({expected}, asks)


def test_a_full_card_is_offered_stepwise_untested():
    policy = decide(with_stepwise_spared(report({"rnn cudnn float16": "wrong"}), "cuda:0"))
    rules = GrowingRules(policy, lambda need: policy)
    assert rules.rule_across("cuda:0", "rnn", ["bfloat16", "float16"], None).routes == ("native", "stepwise")


def test_a_timing_in_one_dtype_does_not_order_another():
    tuned = rerouted("rnn", "onednn", "stepwise", dtypes=["float32"], source="tuned")
    rule = GrowingRules(cpu_policy(tuned)).rule_across("cpu", "rnn", ["bfloat16", "float32"], None)
    assert (rule.avoid, rule.routes[0]) == (set(), "onednn")


def test_a_refusal_under_autocast_tests_and_reroutes_autocasts_dtype_alone():
    found, needs = report(devices=(CPU,)), []
    layer, steps = nn.LSTM(8, 8).requires_grad_(False), randn(5, 2, 8)
    refusal = RuntimeError("could not create a primitive descriptor")
    at_first = decide(with_stepwise_spared(found, "cpu"))
    with (
        spied(LIBRARY, lambda data, *_: data.dtype == torch.bfloat16 and refusal),
        routed_by(at_first, examine=lambda need: needs.extend(need.subjects) or decide(found)),
    ):
        with (
            torch.autocast("cpu"),
            pytest.warns(xcompat.XcompatWarning, match="under autocast to bfloat16: "),
        ):
            assert layer(steps)[0].dtype == torch.bfloat16
        _, kernels = profiled(layer, steps)
    assert needs == [("cpu", "rnn", "bfloat16")] and LIBRARY in kernels


def test_autocast_leaves_float64_to_its_own_rules():
    operation = operation_for("aten::lstm.input", "cpu")
    with torch.autocast("cpu"):
        assert operation.inner_dtypes((randn(1, dtype=torch.float64),)) == ()


def test_the_first_call_obeys_the_verdict_that_it_waited_for():
    found, settings = report(BAD_CELLS, devices=(CPU,)), from_arguments(routes={"rnn": "native"})
    at_first = decide(with_stepwise_spared(found, "cpu"), settings)
    with routed_by(at_first, examine=lambda need: decide(found, settings)):
        assert reached_under_autocast() == {LIBRARY}


@pytest.mark.parametrize("status", ["wrong", "unsupported", "inconclusive"])
def test_a_last_resort_keeps_another_dtypes_ban_where_no_route_of_ours_works(status):
    statuses = {"rnn onednn float32": "wrong", "rnn stepwise bfloat16": status}
    layer, steps = nn.LSTM(8, 8).requires_grad_(False), randn(5, 2, 8)
    expected = layer(steps)[0].bfloat16()
    policy = decide(report(statuses, devices=(CPU,)))
    with spied("aten::tanh") as in_cells, routed_by(policy), torch.autocast("cpu"):
        (found, _), kernels = profiled(layer, steps)
    assert LIBRARY not in kernels and {each.dtype for each in in_cells} == {torch.float32}
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("route", ["float32", "float64"])
def test_a_wider_route_serves_under_autocast_and_keeps_its_dtype(route):
    layer, steps = nn.LSTM(8, 8).requires_grad_(False), randn(5, 2, 8)
    expected = layer(steps)[0].bfloat16()
    ban = rerouted("rnn", "onednn", route, dtypes=["bfloat16"], source="learned")
    with spied(LIBRARY) as seen, installed(ban), torch.autocast("cpu"):
        found = [layer(steps)[0] for _ in range(3)]
    assert all(each.dtype != torch.bfloat16 for each in seen)
    torch.testing.assert_close(found, [expected] * 3, atol=0.02, rtol=0)


def test_a_setting_for_the_inputs_dtype_holds_after_a_real_probe():
    xcompat.configure(strict=True, routes={"rnn fp32": "stepwise"})
    assert reached_under_autocast() == {CELLS}


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_a_gpus_library_is_taken_to_run_in_float16(library):
    operation = operation_for("aten::lstm.input", "cuda")
    operation.library, operation.autocast_dtype = library, lambda: torch.bfloat16
    assert operation.inner_dtypes((randn(1),)) == (torch.bfloat16, torch.float16)


@pytest.mark.parametrize(
    ("dtype", "cast_to", "banned"),
    [
        (torch.float32, torch.bfloat16, "bfloat16"),
        (torch.float32, torch.bfloat16, "float32"),
        (torch.float32, torch.float16, "float32"),
        (torch.bfloat16, torch.bfloat16, "bfloat16"),
    ],
)
def test_a_recurrent_route_holds_under_autocast(dtype, cast_to, banned):
    layer, steps = nn.LSTM(8, 8), randn(5, 2, 8, dtype=dtype)
    with torch.no_grad():
        expected = layer(steps.float())[0].to(cast_to)
        with (
            spied(LIBRARY) as seen,
            installed(rerouted("rnn", "onednn", "stepwise", dtypes=[banned])),
            torch.autocast("cpu", cast_to),
        ):
            for _ in range(2):
                torch.testing.assert_close(layer(steps)[0], expected, atol=0.02, rtol=0)
    assert seen == []


def test_a_ban_in_half_precision_leaves_a_recurrent_layer_alone_without_autocast():
    ban = rerouted("rnn", "onednn", "stepwise", dtypes=["bfloat16"])
    with spied(LIBRARY) as seen, installed(ban), torch.no_grad():
        nn.LSTM(8, 8)(randn(5, 2, 8))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("batch_sizes", "states"),
    [
        (torch.tensor([2, 2]), []),
        (torch.tensor([2, 2]), [(1, 2, 8)]),
        (torch.tensor([2, 2]), [(8,), (8,)]),
        (torch.tensor(2), [(1, 2, 8)] * 2),
        (torch.tensor([2, 2], dtype=torch.int32), [(1, 2, 8)] * 2),
    ],
)
def test_an_invalid_recurrent_call_gets_torchs_error(batch_sizes, states):
    def error():
        state, weights = [randn(*shape) for shape in states], list(nn.LSTM(8, 8).parameters())
        with pytest.raises((RuntimeError, IndexError)) as raised, torch.no_grad():
            torch.lstm(randn(4, 8), batch_sizes, state, weights, True, 1, 0.0, False, False)
        return raised.type, str(raised.value)

    expected = error()
    with installed(rerouted("rnn", "onednn", "stepwise")):
        assert error() == expected


@pytest.mark.parametrize("lengths", [[5], [5, 5], [5, 3], [1, 1, 1], [2, 1]], ids=str)
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_packed_sequences_are_rerouted_just_where_torch_gives_them_to_the_library(layer, lengths):
    model = layer(8, 8).requires_grad_(False)
    packed = nn.utils.rnn.pack_sequence([randn(length, 8) for length in lengths])
    expected, stock_kernels = profiled(model, packed)
    with installed(rerouted("rnn", "onednn", "stepwise")):
        found, kernels = profiled(model, packed)
    assert LIBRARY not in kernels
    assert (CELLS in kernels) == (LIBRARY in stock_kernels)
    torch.testing.assert_close(list(tensors_in(found)), list(tensors_in(expected)), check_stride=True)


@pytest.mark.parametrize("banned", [False, True])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_compiles_with_dynamic_sizes(layer, banned):
    model, steps = layer(8, 8), randn(3, 2, 8)
    bans = [rerouted("rnn", "onednn", "stepwise")] * banned
    torch._dynamo.reset()
    with torch.no_grad(), torch._dynamo.config.patch(allow_rnn=True):
        expected = model(steps)
        with spied(LIBRARY) as seen, installed(*bans, guards=[quirk.id for quirk in QUIRKS]):
            found = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)(steps)
    torch.testing.assert_close(found, expected)
    assert not (banned and seen)
