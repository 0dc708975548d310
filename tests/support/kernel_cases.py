"""Calls for the Triton kernels. `python -m support.kernel_cases DEVICE DTYPE...` prints each one's error.

Operands lie among NaNs, so that a kernel which reads past one spoils its result.
"""

import json
import math
import sys

import torch
import torch.nn.functional as F

from xcompat.ops.attention.kernels import Attention
from xcompat.ops.convolution.kernels import Conv
from xcompat.ops.convolution.phases import transposed_as_forward

ROUNDING = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
"""Of the largest right value: for 16 bits, four roundings."""


class Maker:
    def __init__(self, device, dtype):
        self.device, self.dtype = device, getattr(torch, dtype)
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape, offset=16, times=1.0, plus=0.0):
        size = math.prod(shape)
        memory = torch.full((size + 4096,), math.nan, dtype=self.dtype, device=self.device)
        values = torch.randn(shape, generator=self.generator) * times + plus
        return memory[offset : offset + size].view(shape).copy_(values)

    def attention(self, queries=70, keys=150, head=32, value_head=None, heads=(1, 1, 1), **options):
        sizes = zip(heads, (queries, keys, keys), (head, head, value_head or head), strict=True)
        return Attention(*(self(2, *each) for each in sizes), **options)

    def blind(self, *shape):
        """Every third row sees nothing, and the others nothing at first."""
        mask = self(*shape) > 0
        mask[..., ::3, :] = mask[..., :70] = False
        return mask

    def conv(self, channels=8, filters=8, sizes=(9, 8), taps=None, groups=1, bias=True, images=2, **options):
        dims = len(sizes)
        geometry = {"stride": [1] * dims, "padding": [1] * dims, "dilation": [1] * dims}
        geometry |= {"transposed": False, "output_padding": [0] * dims, **options}
        widths = (channels, filters // groups) if geometry["transposed"] else (filters, channels // groups)
        operands = self(images, channels, *sizes), self(*widths, *(taps or [3] * dims))
        return Conv(*operands, self(filters) if bias else None, groups=groups, **geometry)


def _lowest(make):
    mask = make(70, 150, times=0)
    mask[:, :140] = torch.finfo(mask.dtype).min
    return mask


def _last(conv):
    input, weight = (each.movedim(1, -1).contiguous().movedim(-1, 1) for each in conv[:2])
    return conv._replace(input=input, weight=weight)


ATTENTION = {
    **{
        f"head {head}": lambda m, head=head: m.attention(20, 140, head) for head in (3, 40, 80, 128, 160, 512)
    },
    "value head": lambda m: m.attention(head=64, value_head=20),
    "one of each": lambda m: m.attention(1, 1),
    "whole blocks": lambda m: m.attention(128, 256, 64),
    "causal": lambda m: m.attention(300, 300, causal=True),
    "causal, wide": lambda m: m.attention(causal=True),
    "causal, tall": lambda m: m.attention(200, 70, causal=True),
    "GQA": lambda m: m.attention(20, heads=(6, 2, 3), gqa=True),
    "broadcast heads": lambda m: m.attention(20, heads=(1, 3, 1)),
    "negative scale": lambda m: m.attention(scale=-0.3),
    "zero scale": lambda m: m.attention(scale=0.0, mask=m.blind(70, 150)),
    "blind rows": lambda m: m.attention(heads=(2, 2, 2), mask=m.blind(2, 2, 70, 150)),
    "blind rows, additive": lambda m: m.attention(mask=m(70, 150).masked_fill(~m.blind(70, 150), -math.inf)),
    "causal and masked": lambda m: m.attention(mask=m(70, 150) > -1, causal=True),
    "mask over keys": lambda m: m.attention(mask=m(150, offset=1)),
    "mask over rows": lambda m: m.attention(mask=m(2, 1, 70, 1) > 0),
    "transposed float32 mask": lambda m: m.attention(mask=m(150, 70).float().mT * 3),
    "aligned mask": lambda m: m.attention(keys=96, mask=m(2, 1, 1, 96).expand(2, 1, 70, 96)),
    "lowest float": lambda m: m.attention(mask=_lowest(m)),
    "heads inside": lambda m: Attention(*m(2, 70, 3, 2, 32).permute(2, 0, 3, 1, 4)),
    "odd strides": lambda m: Attention(
        m(1, 2, 9, 36)[..., :32], m(1, 2, 32, 70).mT, m(1, 2, 70, 32, offset=1)
    ),
    "shared keys": lambda m: Attention(m(3, 2, 9, 32), m(1, 2, 70, 32), m(70, 32)),
    "2D": lambda m: Attention(m(9, 32), m(70, 32), m(70, 32), m(9, 70) > 0),
    "5D": lambda m: Attention(m(2, 3, 1, 9, 8), m(3, 2, 7, 8), m(2, 1, 2, 7, 8), m(2, 1, 1, 9, 7)),
}
CONVOLUTION = {
    "3x3": lambda m: m.conv(),
    "several tiles": lambda m: m.conv(72, 136, (13, 11)),
    "image to image": lambda m: m.conv(3, 3, bias=False),
    "1x1": lambda m: m.conv(20, 5, taps=(1, 1), padding=[0, 0]),
    "one position": lambda m: m.conv(sizes=(3, 3), padding=[0, 0], images=5),
    "1D": lambda m: m.conv(sizes=(50,), taps=(7,), padding=[9], dilation=[3]),
    "3D": lambda m: m.conv(
        5, 6, (4, 7, 6), (2, 3, 1), stride=[1, 2, 3], padding=[1, 0, 2], dilation=[2, 1, 1]
    ),
    "strided": lambda m: m.conv(taps=(4, 2), stride=[2, 3], padding=[3, 0], dilation=[1, 2]),
    "groups": lambda m: m.conv(15, 21, groups=3),
    "depthwise": lambda m: m.conv(4, 8, groups=4),
    "channels last": lambda m: _last(m.conv(16, 16, groups=2)),
    "channels last, odd": lambda m: _last(m.conv(6, 10, (4, 5, 3), groups=2)),
    "views": lambda m: m.conv()._replace(input=m(2, 8, 8, 9, offset=1).mT, bias=m(16, offset=1)[::2]),
    "transposed": lambda m: m.conv(taps=(4, 4), stride=[2, 2], transposed=True),
    "transposed 1D": lambda m: m.conv(6, 4, (11,), groups=2, stride=[3], transposed=True, output_padding=[2]),
}


def _wide(call):
    return type(call)(*(each.cpu().double() if _is_float(each) else each for each in call))


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def right_attention(call):
    query, key, value, mask = _wide(call)[:4]
    if call.gqa:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query @ key.mT * call.scaling
    if mask is not None:
        scores = scores + (mask if mask.is_floating_point() else mask.cpu().double().log())
    if call.causal:
        scores = scores + torch.ones(scores.shape[-2:]).tril().log()
    return F.softmax(scores, -1).nan_to_num(0.0) @ value


def error(output, right):
    assert output.shape == right.shape
    return float((output.cpu().double() - right).abs().nan_to_num(math.inf).max() / right.abs().max())


def errors(device, dtype):
    from xcompat.ops.attention.triton_kernel import attend
    from xcompat.ops.convolution.triton_kernel import convolve

    for name, make in ATTENTION.items():
        call = make(Maker(device, dtype))
        yield name, error(attend(call, name == "heads inside"), right_attention(call))
    for name, make in CONVOLUTION.items():
        conv = make(Maker(device, dtype))
        last = name.startswith("channels last")
        output = transposed_as_forward(conv, convolve) if conv.transposed else convolve(conv, last)
        assert (output.movedim(1, -1) if last else output).is_contiguous()
        wide = _wide(conv)
        yield name, error(output, torch.convolution(wide.input.contiguous(), *wide[1:9]))


if __name__ == "__main__":
    print(json.dumps({dtype: dict(errors(sys.argv[1], dtype)) for dtype in sys.argv[2:]}))
