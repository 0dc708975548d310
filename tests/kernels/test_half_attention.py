"""Attention from 16-bit products, against float64."""

import pytest
from support.kernel_cases import ATTENTION, ROUNDING, Maker, error, right_attention

from xcompat.ops.attention.half import in_half_precision

pytestmark = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def error_of(call):
    """The worse of a small call's way and a large call's."""
    right = right_attention(call)
    return max(error(in_half_precision(call, 60_000, few_scores), right) for few_scores in (0, 1 << 30))


@pytest.mark.parametrize("name", ATTENTION)
def test_values(name, dtype):
    assert error_of(ATTENTION[name](Maker("cpu", dtype))) < ROUNDING[dtype]


@pytest.mark.parametrize("score", [100, -100, 3000])
@pytest.mark.parametrize("masked", [False, True])
def test_large_scores_lose_no_accuracy(score, masked, dtype):
    make = Maker("cpu", dtype)
    call = make.attention(head=64, mask=make.blind(70, 150) if masked else None)
    call.query[..., 0], call.key[..., 0] = score / 16, 128
    rounded = ((call.query * call.scaling) @ call.key.mT).softmax(-1) @ call.value
    assert error(rounded, right_attention(call._replace(mask=None))) > ROUNDING[dtype]
    assert error_of(call) < ROUNDING[dtype]


@pytest.mark.parametrize("size", [300, 12_000])
def test_scores_past_the_range_of_float16_do_not_overflow(size, dtype):
    call = Maker("cpu", dtype).attention(head=64)
    call = call._replace(query=call.query * size, key=call.key * size)
    assert error_of(call) < ROUNDING[dtype]


def test_a_large_bias_on_a_whole_row_loses_no_accuracy(dtype):
    make = Maker("cpu", dtype)
    assert error_of(make.attention(mask=make(70, 150, plus=-1000))) < ROUNDING[dtype]
