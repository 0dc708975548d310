"""Routes hold wherever an app calls from, touch nothing else, and can be undone."""

import contextlib
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.faults import CONV, FLASH
from support.policies import cpu_policy, installed, needs_wrapping, randn, rerouted, spied
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as imported_earlier

from xcompat.calls import Watch
from xcompat.ops import OVERLOADS, QUIRKS, private
from xcompat.policy.model import Decision, Flag, Policy, Repair
from xcompat.probing.setups import Setup
from xcompat.routing.install import Installation
from xcompat.routing.rules import Rules

ALL_GUARDS = [quirk.id for quirk in QUIRKS]
BROKEN = (
    rerouted("conv2d", "onednn", "native"),
    rerouted("conv_transpose2d", "onednn", "matmul"),
    rerouted("sdpa", "flash", "chunked"),
    rerouted("sdpa_backward", "flash", "chunked"),
)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down, self.up = nn.Conv2d(4, 8, 3, 2, 1), nn.ConvTranspose2d(8, 4, 4, 2, 1)

    def forward(self, image):
        small = self.down(image)
        tokens = small.flatten(2).unsqueeze(1).contiguous()
        return self.up(F.scaled_dot_product_attention(tokens, tokens, tokens).view(small.shape))


@contextlib.contextmanager
def broken_and_routed(**options):
    def fail(*args):
        return AssertionError("a broken kernel was called")

    with spied(CONV, fail), spied(FLASH, fail), installed(*BROKEN, **options):
        yield


def in_threads(model, image):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda _: model(image), range(16)))[-1]


def within(context):
    def run(model, image):
        with context():
            return model(image)

    return run


def only_flash():
    return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION)


def compiled(backend, context=contextlib.nullcontext, **options):
    def run(model, image):
        torch.compiler.reset()
        with context():
            return torch.compile(model, backend=backend, fullgraph=True, **options)(image)

    return run


WAYS = {
    "threads": in_threads,
    "no_grad": within(torch.no_grad),
    "inference mode": within(torch.inference_mode),
    "autocast": within(lambda: torch.autocast("cpu")),
    "the app's sdpa_kernel": within(only_flash),
    "script": lambda model, image: torch.jit.script(model)(image),
    "trace": lambda model, image: torch.jit.trace(model, image)(image),
    "compile": compiled("aot_eager"),
    "compile, dynamic": compiled("aot_eager", dynamic=True),
    "compile in inference mode": compiled("aot_eager", torch.inference_mode),
    "inductor": compiled("inductor", torch.no_grad),
}


@needs_wrapping
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
def test_routes_hold(way):
    if way == "inductor" and (sys.platform != "linux" or not shutil.which("g++")):
        pytest.skip("inductor needs g++")
    model, image = Model(), randn(2, 4, 8, 8)
    expected = model(image)
    with broken_and_routed(guards=ALL_GUARDS[:1]):
        found = WAYS[way](model, image)
    torch.testing.assert_close(found.float(), expected, atol=0.03 if way == "autocast" else 1e-5, rtol=0)


@needs_wrapping
def test_a_name_imported_earlier_and_multihead_attention_are_routed():
    layer, tokens = nn.MultiheadAttention(16, 2), randn(5, 2, 16)
    expected = layer(tokens, tokens, tokens, need_weights=False)[0], imported_earlier(*[tokens[None]] * 3)
    with broken_and_routed():
        found = layer(tokens, tokens, tokens, need_weights=False)[0], imported_earlier(*[tokens[None]] * 3)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("route", ["forward_conv", "native", "matmul"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_and_gradients_keep_torchs_strides(route, layout):
    layer, image = (
        nn.ConvTranspose2d(4, 6, 4, 2, 1),
        randn(2, 4, 5, 5).contiguous(memory_format=layout).requires_grad_(),
    )

    def run():
        output = layer(image)
        return output, *torch.autograd.grad(output.sin().sum(), [image, *layer.parameters()])

    expected = run()
    with installed(
        rerouted("conv_transpose2d", "onednn", route),
        rerouted("conv_transpose2d_backward_data", "onednn", route),
        rerouted("conv_transpose2d_backward_weight", "onednn", "matmul"),
    ):
        torch.testing.assert_close(run(), expected, check_stride=True, atol=1e-4, rtol=1e-4)


def test_healthy_calls_keep_their_bits():
    model, image = Model(), randn(2, 4, 8, 8)

    def run():
        output = model(image)
        return output, *torch.autograd.grad(output.sum(), list(model.parameters()))

    expected = run()
    with installed(guards=["attention-alignment", "attention-gradient-alignment", "attention-masked-rows"]):
        for _ in range(2):  # The first call plans, and the second takes the short way.
            torch.testing.assert_close(run(), expected, atol=0, rtol=0)


def test_only_the_broken_dtype_is_rerouted():
    with spied(CONV) as seen, installed(rerouted("conv2d", "onednn", "native", dtypes=["bfloat16"])):
        for dtype in (torch.bfloat16, torch.float32):
            F.conv2d(randn(2, 4, 8, 8, dtype=dtype), randn(4, 4, 3, 3, dtype=dtype))
    assert [each.dtype for each in seen] == [torch.float32]


def test_a_route_holds_when_the_app_switches_the_library_back_on(monkeypatch):
    with spied(CONV) as seen, installed(rerouted("conv2d", "onednn", "native")):
        for enabled in (False, False, True):
            monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
            F.conv2d(randn(2, 4, 8, 8), randn(4, 4, 3, 3))
    assert seen == []


def test_a_learned_route_is_for_one_shape_and_a_tuned_one_for_a_class():
    calls, weight = [], randn(4, 4, 3, 3)

    class Recorder:
        def begin(self, call, route):
            calls.append(call)

        def end(self, call):
            pass

    def widths_on_onednn(*decisions, **options):
        with spied(CONV) as seen, installed(*decisions, **options):
            for width in (9, 9, 10, 100):
                F.conv2d(randn(2, 4, 8, width), weight)
        return [each.shape[-1] for each in seen]

    assert widths_on_onednn(watch=Watch(Recorder())) == [9, 9, 10, 100]
    assert len(calls) == 3
    assert widths_on_onednn(
        rerouted("conv2d", "onednn", "native", source="learned", only=calls[0].signature())
    ) == [10, 100]
    assert widths_on_onednn(
        rerouted("conv2d", "onednn", "native", source="tuned", only=calls[0].size_class())
    ) == [100]


def test_each_gpu_keeps_its_own_routes():
    verified = {name: {"conv2d float16": ("cudnn", "native")} for name in ("cuda:0", "cuda:1")}
    rules = Rules(
        Policy(
            "cuda", (Decision("cuda:1", "conv2d", "float16", ("cudnn",), ("native",), ""),), verified=verified
        )
    )
    assert [rules.rule(name, "conv2d", "float16", None).avoid for name in verified] == [set(), {"cudnn"}]
    assert not rules.covers("cuda:2")


INVALID = {
    "channels": lambda: F.conv2d(randn(2, 3, 8, 8), randn(4, 4, 3, 3)),
    "kernel too large": lambda: F.conv2d(randn(2, 4, 2, 2), randn(4, 4, 3, 3)),
    "weight dtype": lambda: F.conv2d(randn(2, 4, 8, 8), randn(4, 4, 3, 3).double()),
    "bias dtype": lambda: F.conv2d(randn(2, 4, 8, 8), randn(4, 4, 3, 3), randn(4).double()),
    "output padding": lambda: F.conv_transpose2d(randn(2, 4, 8, 8), randn(4, 4, 3, 3), output_padding=2),
    "head sizes": lambda: F.scaled_dot_product_attention(
        randn(1, 2, 4, 8), randn(1, 2, 4, 4), randn(1, 2, 4, 8)
    ),
    "heads": lambda: F.scaled_dot_product_attention(randn(1, 4, 4, 8), *[randn(1, 2, 4, 8)] * 2),
    "mask shape": lambda: F.scaled_dot_product_attention(*[randn(1, 2, 4, 8)] * 3, randn(3, 3)),
    "mask dtype": lambda: F.scaled_dot_product_attention(*[randn(1, 2, 4, 8)] * 3, randn(4, 4).long()),
}


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_call_raises_torchs_own_error(name):
    with pytest.raises(RuntimeError) as expected:
        INVALID[name]()
    with installed(*BROKEN, guards=ALL_GUARDS), pytest.raises(RuntimeError) as found:
        F.conv2d(
            randn(2, 4, 8, 8), randn(4, 4, 3, 3)
        )  # A valid call of the same shapes must not vouch for it.
        INVALID[name]()
    assert str(found.value) == str(expected.value)


def test_undo_restores_the_dispatcher_and_the_flags():
    functions = [function for each in OVERLOADS for function in filter(private.exists, each.functions)]

    def state():
        tables = [sorted(torch._C._dispatch_dump(function).splitlines()) for function in functions]
        return (
            tables,
            private.get_flag("sdpa.flash"),
            private.get_flag("cudnn.benchmark"),
            list(sys.meta_path),
        )

    before = state()
    repair = Repair("cudnn-benchmark", Setup(flags={"cudnn.benchmark": True}), "")
    policy = cpu_policy(
        *BROKEN,
        rerouted("topk", "native", "decomposed"),
        flags=(Flag("sdpa.flash", False, ""),),
        repairs=(repair,),
    )
    installation = Installation(policy, Watch(None, thorough=True))
    during = state()
    installation.undo()
    assert all(old != new for old, new in zip(before[:3], during, strict=False))
    assert state() == before


@pytest.mark.parametrize("keep", [False, True])
def test_an_app_that_switches_a_sound_library_off(keep, monkeypatch, capsys):
    with spied(CONV) as seen, installed(keep_library_on=keep):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        for width in (8, 9):
            F.conv2d(randn(2, 4, 8, width), randn(4, 4, 3, 3))
    assert len(seen) == 2 * keep
    assert capsys.readouterr().err.count("keep_library_on = yes") == (not keep)


@pytest.mark.parametrize("route", ["native", "matmul", "forward_conv"])
def test_a_remembered_route_follows_each_calls_layout_and_keeps_no_tensor_alive(route):
    weight = randn(8, 8, 4, 4)
    images = [
        randn(2, 8, 16, 16).contiguous(memory_format=each)
        for each in (torch.contiguous_format, torch.channels_last) * 2
    ]
    expected = [F.conv_transpose2d(image, weight, stride=2) for image in images]
    with installed(rerouted("conv_transpose2d", "onednn", route)):
        for image, stock in zip(images, expected, strict=True):
            operand = image.clone()
            found, alive = F.conv_transpose2d(operand, weight, stride=2), weakref.ref(operand)
            del operand
            torch.testing.assert_close(found, stock, check_stride=True, atol=1e-4, rtol=1e-4)
            assert alive() is None
