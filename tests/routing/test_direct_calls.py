"""The kernel in front of cuDNN's own entry, given CPU tensors. oneDNN stands in for cuDNN behind the router."""

from dataclasses import replace

import pytest
import torch
from support.faults import CONV
from support.policies import cpu_policy, needs_wrapping, randn, rerouted, spied

from xcompat.calls import Exempt
from xcompat.ops import private
from xcompat.ops.convolution import direct
from xcompat.routing.flags import Flags
from xcompat.routing.gate import Gate
from xcompat.routing.on_demand import GrowingRules


@needs_wrapping
@pytest.mark.parametrize(("side", "reaches_the_library"), [(16, True), (32, False)])
def test_a_direct_call_reaches_the_library_only_if_it_is_exempt(side, reaches_the_library, monkeypatch):
    (decision,) = rerouted("conv2d", "onednn", "native", dtypes=["float32"], exempt=Exempt(4096, 4096))
    policy = cpu_policy([replace(decision, avoid=("cudnn", "onednn"))])
    gate = Gate(
        "aten::_convolution", "cpu", private.current_kernel, GrowingRules(policy), Flags(policy), None
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            private, "current_kernel", lambda *_: lambda *_: pytest.fail("The router was passed by.")
        )
        patch.setattr(private, "override", lambda function, device, kernel: kernel)
        (kernel,) = direct.intercept_direct_calls(gate)
    image, weight = randn(2, 8, side, side), randn(8, 8, 3, 3)
    with spied(CONV) as seen:
        got = kernel(image, weight, [0, 0], [1, 1], [1, 1], 1, False, False, True)
    assert bool(seen) == reaches_the_library
    torch.testing.assert_close(got, torch.conv2d(image.double(), weight.double()).float(), atol=1e-4, rtol=0)
