"""The Triton kernels compile for cards that are not here, and fit their shared memory. Nothing runs."""

import pytest
import torch
from packaging.version import Version
from support.kernel_cases import Maker
from support.triton_target import compiling_for, needs_triton

from xcompat.ops.triton_tiles import TABLE, Card, tiles_for

KIB = 1024
CARDS = {"gfx1030": 64, "gfx1100": 64, "gfx1201": 64, "sm_75": 64, "sm_86": 99, "sm_90": 227}


@pytest.fixture
def run():
    from xcompat.ops.attention.triton_kernel import attend
    from xcompat.ops.convolution.triton_kernel import convolve

    return lambda call: (attend if hasattr(call, "query") else convolve)(call)


def largest_calls():
    """Each tile of a row of the table, with the operands that need most shared memory."""
    half, single = Maker("cpu", "float16"), Maker("cpu", "float32")
    for head in (64, 128, 512):
        yield half.attention(head=head)
        yield half.attention(head=head, mask=single(70, 150))
    yield single.attention(mask=single(70, 150))
    yield from (make.conv(128, 128) for make in (half, single))


@needs_triton
@pytest.mark.parametrize("architecture", CARDS)
def test_every_tile_fits_the_card(architecture, run):
    import triton

    if architecture == "gfx1030" and Version(triton.__version__) >= Version("3.9"):
        pytest.skip("Triton 3.9 refuses gfx1030")
    card = Card(architecture, CARDS[architecture] * KIB)
    with compiling_for(*card) as compiled:
        for call in largest_calls():
            run(call)
    assert len(set(compiled)) == 11  # Each convolution also moves channels.
    assert max(each.metadata.shared for each in compiled) <= tiles_for(card).shared_memory
    if architecture in ("gfx1100", "gfx1201"):
        assert "v_wmma" in compiled[0].asm["amdgcn"]


@needs_triton
def test_a_new_length_or_resolution_compiles_nothing(run):
    make = Maker("cpu", "float16")
    with compiling_for("gfx1100", 64 * KIB) as compiled:
        for size in (1, 16, 77, 128):
            run(make.attention(size, 129 - size, 64, heads=[size % 5] * 3, causal=size > 20))
            run(make.attention(size, size, 64, mask=torch.ones(size, size)))
            run(make.conv(128, 128, (size, 3), images=size % 5, bias=size > 20))
    assert len(compiled) >= 16
    assert len(set(compiled)) == 4


def test_a_card_with_less_shared_memory_gets_smaller_tiles():
    chosen = [tiles_for(Card("sm_90", size * KIB)) for size in (227, 100, 64)]
    assert chosen == [TABLE[0], TABLE[1], TABLE[-1]]
    with pytest.raises(RuntimeError, match="too little shared memory"):
        tiles_for(Card("sm_90", 16 * KIB))
