"""The `triton` routes as an app meets them. Run as a program, on the CPU with Triton's interpreter on."""

import torch
import torch.nn.functional as F
from support.policies import EVERY_ROUTE, installed, randn
from torch.autograd import forward_ad

from xcompat.ops import DTYPES
from xcompat.ops.attention import triton_kernel as attention
from xcompat.ops.convolution import triton_kernel as convolution
from xcompat.policy.model import Decision


def model(image, weight):
    hidden = F.conv2d(image, weight, padding=1)
    tokens = F.conv_transpose2d(hidden, weight).flatten(2).mT.unflatten(2, (2, 4)).transpose(1, 2)
    return F.scaled_dot_product_attention(*[tokens.contiguous()] * 3)


def with_gradients(run):
    operands = [each.requires_grad_() for each in (randn(2, 8, 4, 4), randn(8, 8, 3, 3) / 10)]
    output = run(*operands)
    return output, *torch.autograd.grad(output.square().sum(), operands)


def with_tangent(run):
    with forward_ad.dual_level(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return forward_ad.unpack_dual(
            run(forward_ad.make_dual(*[randn(2, 8, 4, 4)] * 2), randn(8, 8, 3, 3) / 10)
        )


def main():
    launched = []
    for module in (attention, convolution):
        module.launch = lambda kernel, *rest, launch=module.launch, **options: (
            launched.append(kernel.fn.__name__) or launch(kernel, *rest, **options)
        )
    ways = {
        "eager": (lambda: with_gradients(model), 1e-4),
        "autocast": (lambda: with_gradients(torch.autocast("cpu", torch.float16)(model)), 3e-2),
        "compiled": (
            lambda: with_gradients(torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)),
            1e-4,
        ),
        "tangent": (lambda: with_tangent(model), 1e-4),
    }
    ops = "conv2d", "conv_transpose2d", "conv2d_backward_data", "sdpa", "sdpa_backward"
    decisions = [
        Decision("cpu", op, dtype, EVERY_ROUTE, ("triton", "chunked"), "") for op in ops for dtype in DTYPES
    ]
    for name, (way, tolerance) in ways.items():
        expected = way()
        torch.compiler.reset()
        launched.clear()
        with installed(decisions, fast=True):
            for _ in range(2):
                for found, right in zip(way(), expected, strict=True):
                    torch.testing.assert_close(
                        found,
                        right,
                        atol=tolerance * float(right.detach().abs().max()),
                        rtol=0,
                        check_stride=True,
                    )
        print(name, *sorted(set(launched) - {"_move_channels_last"}))


if __name__ == "__main__":
    main()
