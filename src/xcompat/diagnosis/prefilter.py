"""Cut a log of any size down to its start, its end and the places where a phrase may stand.

No Python code runs per line or per match, so the time does not depend on what the log repeats.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import re
import string
from collections.abc import Iterable, Iterator

from xcompat.diagnosis import phrases

PIECE_SIZE = 2048
_BATCH = 512
_EDGE_PIECES = 64
"""Kept from each end: the start names the machine and the end holds the last error."""
_BEFORE, _AFTER = 2, 2
_MOST_PIECES = 600
"""Past this, phrases lose their surroundings, which bounds the work of the later stages."""
_WORD = 8
_MOST_SEARCHES = 80
_RARE_LETTER = b"w"

_NOISE = [
    re.compile(pattern)
    for pattern in (
        rb"\x1b\[[0-?]{0,32}[@-~]",
        rb"\\(?:u[0-9a-f]{4}|x1b)",
        rb"\[[0-9;]{1,24}m",
    )
]
# Digits, T and Z go too, and timestamps with them.
_DROPPED = bytes(byte for byte in range(256) if chr(byte) not in string.ascii_letters or chr(byte) in "tTzZ")

_Pieces = list[tuple[int, str]]


def _skeleton(text: str) -> bytes:
    """A cruder, faster relative of `normalising.fold`."""
    data = text.encode("ascii", "ignore").replace(b"\\n", b"").replace(b"\\r", b"")
    for noise in _NOISE:
        data = noise.sub(b"", data)
    return data.translate(None, _DROPPED).lower()


def _words(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) - len(data) % _WORD].cast("Q")


class _Needle:
    def __init__(self, phrase: str) -> None:
        self._parts = sorted(map(_skeleton, phrases.literals(phrase)), key=len, reverse=True)
        self._pattern = phrases.expression(phrase, lambda part: _skeleton(part).decode(), shortest=False)
        self.anchor = self._parts[0]
        # Wherever the anchor stands, the text's aligned words include one of these sets.
        self.alignments = [frozenset(_words(self.anchor[shift:])) for shift in range(_WORD)]

    def find(self, skeleton: bytes) -> tuple[int, int] | None:
        if len(self._parts) == 1:
            start = skeleton.find(self.anchor)
            return (start, start + len(self.anchor)) if start >= 0 else None
        if not all(part in skeleton for part in self._parts):
            return None
        match = re.search(self._pattern.encode(), skeleton, re.DOTALL)
        return match.span() if match else None


class _Sieve:
    def __init__(self, wanted: Iterable[str]) -> None:
        self._needles = [_Needle(phrase) for phrase in wanted]
        self._vocabulary = frozenset(
            word for each in self._needles for words in each.alignments for word in words
        )

    def _candidates(self, skeleton: bytes) -> list[_Needle]:
        words = self._vocabulary.intersection(_words(skeleton))
        letters = bytes(letter for letter in string.ascii_lowercase.encode() if letter in skeleton)
        needles = [
            needle
            for needle in self._needles
            if any(map(words.issuperset, needle.alignments)) and not needle.anchor.translate(None, letters)
        ]
        if len(needles) <= _MOST_SEARCHES:
            return needles
        # A log with so many near-matches usually repeats itself. Cut at a rare letter, it has few distinct
        # stretches, and each stretch of an anchor that it holds lies inside one of them.
        distinct = b" ".join(set(skeleton.split(_RARE_LETTER)))
        if len(distinct) * 4 > len(skeleton):
            return needles
        return [each for each in needles if all(part in distinct for part in each.anchor.split(_RARE_LETTER))]

    def search(self, window: _Pieces) -> Iterator[tuple[_Needle, int, int]]:
        """Each needle that the window holds, with the range of pieces where it first stands."""
        skeletons = [_skeleton(text) for _, text in window]
        ends = list(itertools.accumulate(map(len, skeletons)))
        skeleton = b"".join(skeletons)
        for needle in self._candidates(skeleton):
            if span := needle.find(skeleton):
                yield needle, bisect.bisect_right(ends, span[0]), bisect.bisect_right(ends, span[1]) + 1


def _pieces(blocks: Iterable[str]) -> Iterator[str]:
    """Short stretches that end at a line break or a space, which keeps sentences and escape codes whole."""
    held = ""
    for block in blocks:
        text, start = held + block, 0
        while (end := start + PIECE_SIZE) <= len(text):
            cut = text.rfind("\n", end - 500, end) + 1 or text.rfind(" ", end - 200, end) + 1 or end
            yield text[start:cut]
            start = cut
        held = text[start:]
    yield held


def excerpts(blocks: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """In the log's order. Each phrase keeps the surroundings of its first place and of a late one."""
    pieces = enumerate(_pieces(blocks))
    head = list(itertools.islice(pieces, 2 * _EDGE_PIECES))
    if len(head) < 2 * _EDGE_PIECES:
        return ["".join(text for _, text in head)]
    sieve = _Sieve(wanted)
    places: dict[_Needle, list[tuple[_Pieces, _Pieces]]] = collections.defaultdict(list)
    tail: collections.deque[tuple[int, str]] = collections.deque(maxlen=_EDGE_PIECES)
    remaining = itertools.chain(head, pieces)
    while batch := list(itertools.islice(remaining, _BATCH)):
        window = list(tail)[-(_BEFORE + _AFTER + 1) :] + batch
        tail.extend(batch)
        for needle, start, stop in sieve.search(window):
            places[needle][1:] = []
            places[needle].append((window[max(start - _BEFORE, 0) : stop + _AFTER], window[start:stop]))
    kept = dict(piece for found in places.values() for surroundings, _ in found for piece in surroundings)
    if len(kept) > _MOST_PIECES:
        kept = dict(piece for found in places.values() for _, place in found for piece in place)
    kept.update(itertools.chain(head[:_EDGE_PIECES], tail))
    runs = itertools.groupby(enumerate(sorted(kept)), lambda pair: pair[1] - pair[0])
    return ["".join(kept[number] for _, number in run) for _, run in runs]
