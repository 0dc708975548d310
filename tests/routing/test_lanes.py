"""The lanes that a GPU gets, here on the CPU."""

import copy
import functools
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from support.faults import CONV, FLASH
from support.policies import installed, needs_wrapping, randn, rerouted, spied
from torch import nn
from torch.utils import checkpoint

from xcompat import XcompatWarning
from xcompat.calls import Watch
from xcompat.ops import private
from xcompat.ops.convolution import routes as convolution
from xcompat.policy.model import Flag
from xcompat.routing.router import Router

pytestmark = needs_wrapping
attention = pytest.importorskip("torch.nn.attention")
ORIGINALS = F.conv2d, F.conv_transpose1d, F.scaled_dot_product_attention
GUARDS = ["attention-alignment", "attention-masked-rows", "attention-mask-dtype", "conv-sample-limit"]


@pytest.fixture
def routed(monkeypatch):
    """The function of each call that reaches a router."""
    heard, make = [], Router.kernel

    def kernel(router):
        inner = make(router)
        return lambda *args, **kwargs: heard.append(router.operation.function) or inner(*args, **kwargs)

    monkeypatch.setattr(Router, "kernel", kernel)
    return heard


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv2d(4, 4, 3, padding="same"), nn.ConvTranspose1d(4, 4, 4, 2, 1)

    def forward(self, image):
        tokens = self.conv(image)
        return self.up(F.scaled_dot_product_attention(tokens, tokens, tokens).flatten(2))


@pytest.mark.parametrize("autocast", [False, True])
def test_healthy_calls_keep_their_bits_and_meet_the_router_once(autocast, routed):
    model, image = Model(), randn(2, 4, 8, 8)
    with torch.autocast("cpu", enabled=autocast):
        expected = model(image)
        with installed(fast=True, guards=GUARDS):
            for _ in range(3):
                torch.testing.assert_close(model(image), expected, atol=0, rtol=0)
    # The CPU's autocast does not reach the level of a convolution's lane.
    assert len(routed) == (7 if autocast else 3)
    assert all(
        now is before
        for now, before in zip(
            (F.conv2d, F.conv_transpose1d, F.scaled_dot_product_attention), ORIGINALS, strict=True
        )
    )


def misaligned(flat):
    return F.scaled_dot_product_attention(*[(flat * 2)[1:].view(1, 2, 4, 8)] * 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_harmless_call_does_not_vouch_for_a_misaligned_one(compiled):
    flat = randn(65)
    expected = misaligned(flat)
    torch.compiler.reset()
    with spied(FLASH) as seen, installed(fast=True, guards=GUARDS):
        F.scaled_dot_product_attention(*[randn(1, 2, 4, 8)] * 3)
        found = (torch.compile(misaligned, backend="aot_eager", fullgraph=True) if compiled else misaligned)(
            flat
        )
    torch.testing.assert_close(found, expected)
    assert [each.data_ptr() % 16 for each in seen] == [0, 0]


def test_multihead_attention_is_guarded():
    layer, tokens = nn.MultiheadAttention(16, 2).bfloat16(), randn(5, 2, 16, dtype=torch.bfloat16)
    masks = []
    remove = private.override(
        FLASH, "cpu", lambda query, *_, attn_mask, **__: masks.append(attn_mask) or (query, query)
    )
    with installed(fast=True, guards=GUARDS):
        layer(tokens, tokens, tokens, attn_mask=randn(5, 5), need_weights=False)
    remove()
    assert [mask.dtype for mask in masks] == [torch.bfloat16]


@pytest.mark.parametrize("function", [CONV, FLASH])
@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_refusal_is_recovered(function, calls_before):
    model, image, refusing = Model(), randn(2, 4, 8, 8), []
    expected = model(image)
    with (
        spied(function, lambda *_: refusing and RuntimeError("miopenStatusUnknownError")),
        installed(fast=True),
    ):
        for _ in range(calls_before):
            model(image)
        refusing.append(True)
        with pytest.warns(XcompatWarning, match="refused"):
            torch.testing.assert_close(model(image), expected)


@pytest.mark.parametrize("source", ["tuned", "probe"])
def test_routes_hold_at_every_call(source):
    decisions = (
        rerouted("conv2d", "onednn", "native", source=source),
        rerouted("sdpa", "flash", "chunked", source=source),
    )
    model, image = Model(), randn(2, 4, 8, 8)
    expected = model(image)
    with (
        spied(CONV) as convolutions,
        spied(FLASH) as attentions,
        installed(*decisions, fast=True),
        torch.no_grad(),
    ):
        for _ in range(3):
            torch.testing.assert_close(model(image), expected)
    assert convolutions == attentions == []


@pytest.mark.parametrize("masked", [False, True])
def test_attention_stays_off_a_backend_that_the_app_switches_back_on(masked):
    operands = [randn(1, 2, 4, 8)] * 3 + [randn(4, 4)] * masked
    expected = F.scaled_dot_product_attention(*operands)
    flags = (Flag("sdpa.flash", False, "synthetic"),)
    with (
        spied(FLASH) as seen,
        installed(rerouted("sdpa", "flash", "chunked", "math"), flags=flags, fast=True),
    ):
        for _ in range(3):
            torch.testing.assert_close(F.scaled_dot_product_attention(*operands), expected)
        with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
            for function in (F.scaled_dot_product_attention, ORIGINALS[2]):
                torch.testing.assert_close(function(*operands), expected)
    assert seen == []


def test_a_lane_follows_the_apps_choice_of_backend():
    operands = [randn(1, 2, 4, 8)] * 3
    with spied(FLASH) as seen, installed(fast=True):
        for backend, calls in (("FLASH_ATTENTION", 3), ("MATH", 3), ("FLASH_ATTENTION", 6)):
            with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
                for _ in range(3):
                    F.scaled_dot_product_attention(*operands)
            assert len(seen) == calls


@pytest.mark.parametrize(
    "attend",
    [ORIGINALS[2], torch.ops.aten.scaled_dot_product_attention, None],
    ids=["bound before", "aten", "scripted"],
)
@pytest.mark.filterwarnings("ignore")
def test_attention_is_guarded_by_any_name(attend):
    attend = (
        attend
        or torch.jit.CompilationUnit(
            "def f(q, k, v):\n  return torch.ops.aten.scaled_dot_product_attention(q, k, v)\n"
        ).f
    )
    with spied(FLASH) as seen, installed(fast=True, guards=GUARDS):
        attend(*[randn(65)[1:].view(1, 2, 4, 8)] * 3)
    assert [each.data_ptr() % 16 for each in seen] == [0]


@pytest.mark.parametrize(
    "convolve",
    [
        ORIGINALS[0],
        torch.conv2d,
        lambda *operands: torch.convolution(*operands, None, [1], [0], [1], False, [0], 1),
    ],
    ids=["bound before", "torch.conv2d", "torch.convolution"],
)
def test_a_convolution_is_recovered_by_any_name(convolve):
    operands = randn(2, 4, 8, 8), randn(4, 4, 3, 3)
    expected = convolve(*operands)
    with (
        spied(CONV, lambda *_: RuntimeError("miopenStatusUnknownError")),
        installed(fast=True),
        pytest.warns(XcompatWarning, match="refused"),
    ):
        torch.testing.assert_close(convolve(*operands), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("holder", "name", "value"),
    [
        ("", "benchmark", True),
        ("", "deterministic", True),
        ("", "enabled", False),
        ("", "allow_tf32", False),
        ("conv", "fp32_precision", "ieee"),
        ("rnn", "fp32_precision", "ieee"),
    ],
)
def test_a_lane_passes_the_flags_that_torch_would(holder, name, value, request):
    operands, heard = (randn(1, 2, 4, 4), randn(2, 2, 1, 1)), []
    cudnn = torch.backends.cudnn
    for flag in ("benchmark", "deterministic", "enabled", "allow_tf32"):
        request.addfinalizer(functools.partial(setattr, cudnn, flag, getattr(cudnn, flag)))
    setattr(getattr(cudnn, holder, cudnn), name, value)
    with spied("aten::_convolution", lambda *args: heard.append(args[9:])):
        F.conv2d(*operands)
        with installed(fast=True):
            for _ in range(2):
                F.conv2d(*operands)
    assert heard == heard[:1] * 3


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.conv2d(x, randn(4, 2, 3, 3), randn(4), 2, (1, 0), 2, 2),
        lambda x: F.conv2d(x, randn(4, 4, 3, 3), padding="same"),
        lambda x: F.conv2d(x, randn(4, 4, 2, 2), padding="same"),
        lambda x: F.conv2d(x[0], randn(4, 4, 3, 3), stride=[2, 1]),
        lambda x: F.conv2d(x.float() * 1j, randn(4, 4, 3, 3) + 1j),
        lambda x: F.conv1d(x[:, :, 0], randn(3, 4, 2), dilation=2),
        lambda x: F.conv_transpose2d(x, randn(4, 3, 3, 3), None, 2, 1, 1),
        lambda x: F.conv_transpose3d(x[:, :, None], randn(4, 3, 1, 3, 3), groups=2),
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3),
        lambda x: F.scaled_dot_product_attention(x, x, x, randn(8, 8) > 0),
        lambda x: F.scaled_dot_product_attention(x, x, x, randn(2, 1, 1, 8)),
        lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True),
        lambda x: F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3),
        lambda x: F.scaled_dot_product_attention(*[x[..., :5]] * 3),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        lambda x: F.scaled_dot_product_attention(*[x[0]] * 3),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)]
)
@pytest.mark.filterwarnings("ignore")
def test_a_lane_gives_stocks_bits_strides_and_gradients(call, dtype, autocast):
    def outcome():
        leaf = randn(2, 4, 8, 8, dtype=dtype, grad=True)
        torch.manual_seed(0)
        with torch.autocast("cpu", enabled=autocast):
            output = call(leaf)
        return output, *torch.autograd.grad(output.abs().sum(), leaf)

    expected = outcome()
    with installed(fast=True):
        for _ in range(3):
            torch.testing.assert_close(outcome(), expected, atol=0, rtol=0, check_stride=True)


def test_a_huge_convolution_is_tiled(monkeypatch):
    monkeypatch.setattr(convolution, "INDEX_LIMIT", 1000)
    image, weight = randn(2, 4, 32, 32), randn(4, 4, 3, 3)
    expected = F.conv2d(image, weight)
    with (
        spied(CONV) as tiles,
        spied("aten::_slow_conv2d_forward") as small_tiles,
        installed(fast=True, guards=GUARDS),
    ):
        torch.testing.assert_close(F.conv2d(input=image, weight=weight), expected)
    assert max(each.numel() for each in tiles + small_tiles) < image.numel() / 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "prepare",
    [
        torch.jit.script,
        lambda model: torch.jit.trace(model, randn(2, 4, 8, 8)),
        torch.fx.symbolic_trace,
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model: torch.export.export(model, (randn(2, 4, 8, 8),)).module(),
        lambda model: lambda image: torch.vmap(model)(image[None])[0],
    ],
    ids=["script", "trace", "fx", "compile", "export", "vmap"],
)
def test_torchs_tools_still_work(prepare):
    model, image = Model(), randn(2, 4, 8, 8)
    expected = model(image)
    torch.compiler.reset()
    with installed(fast=True, guards=GUARDS):
        torch.testing.assert_close(prepare(model)(image), expected)


def test_a_subclass_finds_the_function_by_identity_and_in_tables():
    with installed(fast=True):
        table = {F.conv2d: "in the table"}

        class Quantized(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                return table[function], function is F.conv2d

        assert F.conv2d(randn(1, 1, 3, 3), randn(1, 1, 1, 1).as_subclass(Quantized)) == ("in the table", True)


def test_a_subclass_costs_only_its_own_calls(routed):
    class Quantized(torch.Tensor):
        pass

    model, image = Model(), randn(2, 4, 8, 8)
    with installed(fast=True), torch.no_grad():
        model(image.as_subclass(Quantized))
        model(image)
        routed.clear()
        model(image)
    assert routed == []


def test_names_come_back_only_after_the_last_of_nested_subclass_calls():
    class Quantized(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if not args[0].numel():
                raise ValueError("inner")
            with pytest.raises(ValueError, match="inner"):
                stand_in(randn(0), args[1])
            return function is F.conv2d

    with installed(fast=True):
        stand_in = F.conv2d
        assert stand_in(randn(1), randn(1).as_subclass(Quantized)) is True
        assert F.conv2d is stand_in


@pytest.mark.parametrize(
    "change",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: F.scaled_dot_product_attention(x, x, x, scale=2.0),
        lambda x: F.scaled_dot_product_attention(x, x, x[..., :4]),
        lambda x: F.scaled_dot_product_attention(*[x.mT] * 3),
        lambda x: F.scaled_dot_product_attention(*[x[0]] * 3),
        lambda x: torch.autocast("cpu")(F.scaled_dot_product_attention)(x, x, x),
        lambda x: attention.sdpa_kernel(attention.SDPBackend.MATH)(F.scaled_dot_product_attention)(x, x, x),
    ],
)
def test_a_lane_at_hand_takes_no_other_call_of_its_size(change):
    operand = randn(1, 2, 8, 8)
    expected = change(operand)
    with installed(fast=True):
        for _ in range(3):
            F.scaled_dot_product_attention(operand, operand, operand)
        torch.testing.assert_close(change(operand), expected, atol=0, rtol=0, check_stride=True)


def test_a_stand_in_can_be_copied_and_pickled():
    with installed(fast=True):
        assert F.conv2d is not ORIGINALS[0]
        assert pickle.loads(pickle.dumps(F.conv2d)) is copy.deepcopy(F.conv2d) is F.conv2d


def test_an_apps_own_replacement_is_left_alone(monkeypatch):
    def theirs(*args):
        return ORIGINALS[2](*args)

    monkeypatch.setattr(F, "scaled_dot_product_attention", theirs)
    with installed(fast=True):
        assert F.scaled_dot_product_attention is theirs


@pytest.mark.parametrize("autocast", [False, True])
def test_the_journal_hears_the_same_calls_as_from_the_dispatcher(autocast):
    class Journal(list):
        def begin(self, call, route):
            self.append((call.op, call.dtype, call.signature(), route))

        def end(self, call):
            self.append("end")

    def heard(fast):
        journal, model = Journal(), Model()
        with (
            installed(fast=fast, watch=Watch(journal)),
            torch.autocast("cpu", enabled=autocast),
            torch.no_grad(),
        ):
            for _ in range(2):
                model(randn(2, 4, 8, 8))
        return journal

    assert len(heard(True)) == 6
    assert heard(True) == heard(False)


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.conv2d(randn(2, 3, 8, 8), randn(4, 4, 3, 3)),
        lambda: F.conv2d(randn(2, 4, 8, 8), randn(4, 4, 3, 3), strides=2),
        lambda: F.conv2d(randn(2, 4, 8, 8), None),
        lambda: F.conv2d(randn(2, 4, 8, 8), randn(4, 4, 3, 3).double()),
        lambda: F.scaled_dot_product_attention(randn(1, 2, 4, 8), None, None),
        lambda: F.scaled_dot_product_attention(*[randn(1, 2, 4, 8)] * 2, randn(1, 2, 4, 8).half()),
        lambda: F.scaled_dot_product_attention(*[randn(1, 2, 4, 8)] * 3, is_causal=0),
        lambda: F.scaled_dot_product_attention(*[randn(1, 2, 4, 8)] * 3, causal=True),
        lambda: F.scaled_dot_product_attention(*[randn(1, 2, 4, 8)] * 3, randn(3, 3)),
    ],
)
def test_an_invalid_call_raises_torchs_own_kind_of_error(call):
    with pytest.raises((TypeError, RuntimeError)) as expected:
        call()
    with installed(fast=True, guards=GUARDS):
        F.conv2d(randn(2, 4, 8, 8), randn(4, 4, 3, 3))
        F.scaled_dot_product_attention(*[randn(1, 2, 4, 8)] * 3)
        with pytest.raises(expected.type) as found:
            call()
    assert str(found.value)[:30] == str(expected.value)[:30]


@pytest.mark.filterwarnings("ignore")
def test_a_trace_records_the_ops_that_it_would_without_xcompat():
    def recorded():
        graph = torch.jit.trace(Model(), randn(2, 4, 8, 8)).inlined_graph
        return [node.kind() for node in graph.nodes() if "conv" in node.kind() or "attention" in node.kind()]

    expected = recorded()
    with installed(fast=True, guards=GUARDS):
        assert recorded() == recorded() == expected


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize("decisions", [[], [rerouted("sdpa", "math", "flash", source="tuned")]])
def test_checkpointing_recomputes_what_it_ran(selective, decisions):
    def block(image):
        tokens = F.conv2d(image, randn(4, 4, 1, 1))
        return F.scaled_dot_product_attention(tokens, tokens, tokens, torch.ones(8, 8).tril() > 0)

    def gradient():
        image = randn(2, 4, 8, 8, grad=True)
        saved = [torch.ops.aten.convolution.default, torch.ops.aten._convolution.default]
        options = {"context_fn": lambda: checkpoint.create_selective_checkpoint_contexts(saved)}
        output = checkpoint.checkpoint(block, image, use_reentrant=False, **(options if selective else {}))
        return torch.autograd.grad(output.sum(), image)

    expected = gradient()
    with installed(*decisions, fast=True):
        for _ in range(2):
            torch.testing.assert_close(gradient(), expected)


def test_an_empty_call_stays_off_the_backend():
    operands = [randn(1, 0, 4, 8)] * 3
    with spied(FLASH, lambda *_: ZeroDivisionError("the real kernel would kill the process")):
        try:
            F.scaled_dot_product_attention(*operands)
        except ZeroDivisionError:
            pytest.skip("this torch needs the guard for empty calls")
        with installed(fast=True):
            for _ in range(3):
                assert F.scaled_dot_product_attention(*operands).shape == (1, 0, 4, 8)


def test_a_bias_or_another_layout_makes_a_new_call(routed):
    image, weight = randn(2, 4, 8, 8), randn(4, 4, 3, 3)
    with installed(fast=True):
        for _ in range(2):
            F.conv2d(image, weight)
            F.conv2d(image, weight, randn(4))
            F.conv2d(image.contiguous(memory_format=torch.channels_last), weight)
    assert len(routed) == 3


@pytest.mark.parametrize("name", ["stride", "padding", "dilation", "groups"])
@pytest.mark.parametrize("equal_to_one", [1.0, True])
@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("wrapped", [lambda size: size, lambda size: (size, size)], ids=["bare", "pair"])
def test_a_valid_size_does_not_vouch_for_an_equal_one_of_another_type(
    name, equal_to_one, by_keyword, wrapped
):
    def outcome(size):
        sizes = dict.fromkeys(["stride", "padding", "dilation", "groups"], 1)
        sizes[name] = size if name == "groups" else wrapped(size)
        operands = randn(2, 4, 8, 8), randn(4, 4, 3, 3), None
        try:
            return (
                F.conv2d(*operands, **sizes) if by_keyword else F.conv2d(*operands, *sizes.values())
            ).shape
        except TypeError as error:
            return str(error)

    expected = [outcome(size) for size in (1, equal_to_one)]
    with installed(fast=True):
        assert [outcome(size) for size in (1, equal_to_one)] == expected


@pytest.mark.parametrize("wrapped", [lambda size: size, lambda size: (size, size)], ids=["bare", "pair"])
def test_a_numpy_size_does_not_vouch_for_one_with_the_same_bytes(wrapped):
    image, weight = randn(1, 1, 8, 8), randn(1, 1, 3, 3)
    with installed(fast=True):
        for valid, invalid in [(numpy.int64(0), numpy.float64(0)), (numpy.uint8(255), numpy.int8(-1))]:
            assert F.conv2d(image, weight, padding=wrapped(valid)).shape[-1] == 6 + 2 * int(valid)
            with pytest.raises((TypeError, RuntimeError), match="padding"):
                F.conv2d(image, weight, padding=wrapped(invalid))


def test_a_list_of_sizes_has_a_lane_and_is_read_each_time(routed):
    stride = [1, 1]
    with installed(fast=True):
        for step, size in [(1, 6), (2, 3)] * 2:
            stride[1] = step
            assert F.conv2d(randn(1, 1, 8, 8), randn(1, 1, 3, 3), stride=stride).shape[-1] == size
    assert len(routed) == 2


def test_a_stride_in_a_tensor_is_read_each_time():
    stride = torch.tensor(1)
    with installed(fast=True):
        for size in (6, 3, 2):
            assert F.conv2d(randn(1, 1, 8, 8), randn(1, 1, 3, 3), None, stride).shape[-1] == size
            stride += 1
