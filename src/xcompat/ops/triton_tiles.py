"""Tile sizes of the Triton kernels. They never depend on a length or a timing, so neither do a result's bits."""

from __future__ import annotations

import re
from typing import NamedTuple


class Card(NamedTuple):
    architecture: str
    """As Triton compiles for it: 'sm_90', 'gfx1030', ..."""
    shared_memory: int
    """Bytes for one block."""


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    depth: int
    """Of the query's and the key's head. A longer head takes several steps."""
    width: int
    """Of the value's head. A longer head takes several blocks."""
    warps: int
    stages: int


class ConvTile(NamedTuple):
    positions: int
    filters: int
    depth: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    architectures: str
    shared_memory: int
    """No kernel with these tiles needs more."""
    precision: str
    """How `tl.dot` multiplies float32. Both ways keep float32's accuracy."""
    attention: tuple[AttentionTile, ...]
    """For 16-bit heads up to 64, up to 128, and longer."""
    masked_attention: tuple[AttentionTile, ...]
    float32_attention: AttentionTile
    conv: ConvTile
    float32_conv: ConvTile


_A, _C = AttentionTile, ConvTile
_AMPERE = _A(128, 64, 64, 64, 4, 2), _A(128, 32, 128, 128, 8, 2), _A(64, 32, 64, 256, 8, 2)
_WMMA = _A(128, 32, 64, 64, 8, 1), _A(128, 32, 128, 128, 8, 1), _A(64, 32, 64, 128, 4, 1)
_SCALAR = (_A(64, 32, 32, 64, 8, 1), *[_A(32, 32, 32, 128, 8, 1)] * 2)
TABLE = (
    Tiles(
        "sm_90", 227 << 10, "tf32x3",
        (_A(128, 64, 64, 64, 8, 3), _A(128, 128, 128, 128, 8, 3), _A(128, 64, 128, 256, 8, 3)),
        (_A(64, 64, 64, 64, 4, 3), _A(64, 32, 128, 128, 4, 3), _A(64, 32, 64, 256, 8, 3)),
        _A(64, 32, 64, 64, 4, 2), _C(256, 128, 64, 8, 3), _C(128, 64, 32, 4, 3),
    ),
    Tiles(
        r"sm_(8\d|9\d|\d{3})", 99 << 10, "tf32x3", _AMPERE, _AMPERE,
        _A(64, 32, 64, 64, 4, 1), _C(128, 128, 32, 8, 3), _C(64, 64, 32, 4, 2),
    ),
    Tiles(
        r"gfx(1[12]\w\w|9(08|0a|[45]\w))", 64 << 10, "ieee", _WMMA, _WMMA,
        _A(32, 32, 32, 64, 4, 1), _C(128, 128, 32, 8, 2), _C(64, 64, 16, 4, 1),
    ),
    Tiles(  # No matrix units that Triton uses.
        ".*", 48 << 10, "ieee", _SCALAR, _SCALAR,
        _A(32, 32, 32, 64, 4, 1), _C(128, 64, 16, 8, 1), _C(64, 64, 16, 4, 1),
    ),
)  # fmt: skip


def tiles_for(card: Card) -> Tiles:
    for tiles in TABLE:
        if re.fullmatch(tiles.architectures, card.architecture) and tiles.shared_memory <= card.shared_memory:
            return tiles
    raise RuntimeError(f"{card.architecture} has too little shared memory for xcompat's Triton kernels")


def attention_tile(tiles: Tiles, itemsize: int, head: int, masked: bool) -> AttentionTile:
    """Never narrowed to the head: for sm_90, Triton 3.6 made a wrong kernel of depth 64 and width 32."""
    by_head = tiles.masked_attention if masked else tiles.attention
    return tiles.float32_attention if itemsize == 4 else by_head[(head > 64) + (head > 128)]


def conv_tile(tiles: Tiles, itemsize: int, channels: int, filters: int) -> ConvTile:
    """`channels` and `filters` are those of one group."""
    tile = tiles.float32_conv if itemsize == 4 else tiles.conv
    width = min(tile.filters, 32 if filters <= 32 else 64 if filters <= 64 else 128)
    return tile._replace(filters=width, depth=16 if channels <= 16 else tile.depth)
