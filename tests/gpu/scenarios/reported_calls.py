"""Valid calls of ops outside the probe that users have reported, and their siblings."""

import contextlib
import sys

import torch
from harness import assert_close, device, main
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def compare(function, operand):
    """The result and the gradient."""
    found = []
    for each in (operand.to(device()), operand.double().contiguous()):
        output = function(each.requires_grad_())
        incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        found.append((output, *torch.autograd.grad(output, each, incoming.to(output))))
    for name, got, right in zip(("the output", "the gradient"), *found, strict=True):
        assert_close(name, got, right.detach(), 1e-3)


def checking():
    import xcompat

    return xcompat.check() if "xcompat" in sys.argv else contextlib.nullcontext()


def padded_pooling():
    for size in (2, 3):
        image = torch.randn(2, 16, 20, 20).contiguous(memory_format=torch.channels_last)
        compare(lambda x, size=size: F.avg_pool2d(x, size, 1, 1), image)


def long_adaptive_pooling():
    compare(lambda x: F.adaptive_avg_pool1d(x, 160_000), torch.randn(1, 2, 480_000))


def long_area_resizing():
    compare(lambda x: F.interpolate(x, 100_001, mode="area"), torch.randn(1, 1, 441_000))


def long_adaptive_maximum():
    compare(lambda x: F.adaptive_max_pool1d(x, 160_000), torch.randn(1, 2, 480_000))


def reflecting_many_rows():
    for shape in ((70_000, 1, 16), (1, 70_000, 16)):
        compare(lambda x: F.pad(x, (3, 3), "reflect"), torch.randn(shape))


def reflecting_many_images():
    compare(lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), torch.randn(70_000, 1, 4, 4))


def strong_antialiasing():
    for side, goal, mode in ((941, 10, "bilinear"), (4096, 8, "bicubic")):
        image = torch.randn(1, 1, side, side) + 1
        compare(lambda x, goal=goal, mode=mode: F.interpolate(x, goal, mode=mode, antialias=True), image)


def huge_mask():
    length = 66_560
    query, key, value = torch.randn(3, 1, 1, length, 64, device=device()).bfloat16()
    mask = torch.ones(length, length, dtype=torch.bool, device=device()).tril_(128).triu_(-128)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        output = F.scaled_dot_product_attention(query, key, value, mask[None, None])
    wide = [each.cpu().double() for each in (query[:, :, -32:], key, value)]
    assert_close(
        "the last rows", output[:, :, -32:], F.scaled_dot_product_attention(*wide, mask[-32:].cpu()), 3e-2
    )


def huge_layer_norm():
    """A hot op, so it has no guard."""
    rows = torch.empty(2**22 + 4096, 1024, dtype=torch.bfloat16, device=device()).normal_()
    with checking():
        output = F.layer_norm(rows, (1024,))
    for part in (slice(8), slice(-8, None)):
        assert_close("the rows", output[part], F.layer_norm(rows[part].cpu().double(), (1024,)), 2e-2)


def huge_range():
    numbers = torch.arange(2**32 + 4096, dtype=torch.int64, device=device())
    assert numbers[-4:].tolist() == list(range(2**32 + 4092, 2**32 + 4096))


if __name__ == "__main__":
    main(
        padded_pooling, long_adaptive_pooling, long_area_resizing, long_adaptive_maximum, reflecting_many_rows,
        reflecting_many_images, strong_antialiasing, huge_mask, huge_layer_norm, huge_range,
    )  # fmt: skip
