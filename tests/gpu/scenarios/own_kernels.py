"""What only a card can show of the Triton kernels and of attention from 16-bit products."""

import sys
from pathlib import Path

import torch
from harness import assert_close, main
from torch.nn import functional as F

sys.path.append(str(Path(__file__).parents[2]))

from support import kernel_cases
from support.kernel_cases import ATTENTION, ROUNDING, Maker, error, right_attention

from xcompat.ops.attention.half import _has_wide_product, in_half_precision
from xcompat.ops.attention.kernels import Attention
from xcompat.ops.attention.triton_kernel import attend
from xcompat.ops.convolution.triton_kernel import convolve


def _values(dtype):
    for _ in range(2):  # The second launch goes past Triton's own look-up.
        assert not [each for each in kernel_cases.errors("cuda", dtype) if not each[1] < ROUNDING[dtype]]


def float16():
    _values("float16")


def bfloat16():
    _values("bfloat16")


def float32():
    _values("float32")


def every_convolution_tile():
    for channels, filters in ((a, b) for a in (16, 100) for b in (24, 64, 200)):
        conv = Maker("cuda", "float16").conv(channels, filters, (20, 20))
        right = F.conv2d(*(each.cpu().double() for each in conv[:3]), padding=1)
        assert all(error(convolve(conv, last), right) < ROUNDING["float16"] for last in (False, True))


def half_products():
    assert _has_wide_product(torch.device("cuda"), torch.float16) or torch.__version__ < "2.8"
    for dtype in ("float16", "bfloat16"):
        calls = [make(Maker("cuda", dtype)) for make in ATTENTION.values()]
        for score in (100, -3000):
            calls.append(call := Maker("cuda", dtype).attention(head=64))
            call.query[..., 0], call.key[..., 0] = score / 16, 128
        for call, few_scores in ((call, few) for call in calls for few in (0, 1 << 30)):
            assert error(in_half_precision(call, 60_000, few_scores), right_attention(call)) < ROUNDING[dtype]


def offsets_past_32_bits():
    memory = torch.empty(2**31 + 2**24, dtype=torch.float16, device="cuda")
    far = memory.as_strided((1, 1, 129, 64), (0, 0, 2**24, 1)).normal_()
    near = far.contiguous()
    assert torch.equal(attend(Attention(far, far, far)), attend(Attention(near, near, near)))
    conv = Maker("cuda", "float16").conv(128, 128, images=1)
    image = memory.view(1, 128, -1, 4096)
    last_rows = image[:, :, -3:].normal_().cpu().double()
    right = F.conv2d(last_rows, *(each.cpu().double() for each in conv[1:3]), padding=1)[:, :, -2:]
    assert_close("the last rows", convolve(conv._replace(input=image))[:, :, -2:], right)


def same_bits_every_time():
    make = Maker("cuda", "float16")
    call, conv = make.attention(4096, 4096, 64, heads=(8, 8, 8)), make.conv(320, 320, (64, 64))
    for run in (lambda: attend(call), lambda: convolve(conv)):
        first = run()
        assert all(torch.equal(run(), first) for _ in range(20))


if __name__ == "__main__":
    main(
        float16,
        bfloat16,
        float32,
        every_convolution_tile,
        half_products,
        offsets_past_32_bits,
        same_bits_every_time,
    )
