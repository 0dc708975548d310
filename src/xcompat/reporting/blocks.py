"""A document before it has a format. All its strings are plain text."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Tone = Literal["plain", "quiet", "good", "doubtful", "bad"]


class Words(NamedTuple):
    """A table's cell, or a paragraph. In paragraphs and lists, `backticks` mark something to type."""

    text: str
    tone: Tone = "plain"


class Heading(NamedTuple):
    text: str
    level: int = 2


class Items(NamedTuple):
    lines: Sequence[str]


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[Words]]


class Code(NamedTuple):
    text: str
    language: Literal["python", "text"] = "text"


class Folded(NamedTuple):
    """Long, and of use to few readers."""

    title: str
    table: Table


Block = Words | Heading | Items | Table | Code | Folded


def plain_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    return Table(columns, [[Words(text) for text in row] for row in rows])


def section(title: str, *blocks: Block) -> list[Block]:
    """Without its empty lists and tables, and nothing at all if that leaves only the title."""

    def is_empty(block: Block) -> bool:
        return (isinstance(block, Items) and not block.lines) or (isinstance(block, Table) and not block.rows)

    filled = [block for block in blocks if not is_empty(block)]
    return [Heading(title), *filled] if filled else []
