"""A document as GitHub's Markdown."""

import html
import re
from collections.abc import Iterable

from xcompat.reporting.blocks import Block, Code, Heading, Items, Table, Words
from xcompat.text import printable

# An underscore inside a word starts nothing, and op names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&#$]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.|@")
_ADDRESS = re.compile(r"(?<![^ (])(https?://[\w./:%?=&#+~-]*[\w/])(?![`\w/])")
_LIST_MARK = re.compile(r"^(\d*)([-+=]|(?<=\d)[.)](?= |$))")


def split_commands(text: str) -> list[str]:
    """Prose at the even places, and what stood in backticks at the odd ones."""
    return re.split(r"(?<!`)`([^`]+)`(?!`)", printable(text).strip())


def code_lines(text: str) -> str:
    return "\n".join(printable(line.expandtabs(4)) for line in text.splitlines())


def _escaped(text: str) -> str:
    """An address becomes code, which can be copied from the raw text too and is still no link."""
    parts = enumerate(_ADDRESS.split(printable(text)))
    return "".join(f"`{part}`" if index % 2 else _MARKUP.sub(r"\\\g<0>", part) for index, part in parts)


def _prose(text: str) -> str:
    parts = (f"`{part}`" if index % 2 else _escaped(part) for index, part in enumerate(split_commands(text)))
    return _LIST_MARK.sub(r"\1\\\2", "".join(parts))


def _table(table: Table) -> str:
    def cell(words: Words) -> str:
        return f"**{_escaped(words.text)}**" if words.tone == "bad" else _escaped(words.text)

    rows = [map(_escaped, table.columns), ["---"] * len(table.columns)]
    rows += [map(cell, row) for row in table.rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"{'#' * block.level} {_escaped(block.text)}"
    if isinstance(block, Words):
        return _prose(block.text) if block.tone in ("plain", "quiet") else f"**{_prose(block.text)}**"
    if isinstance(block, Items):
        return "\n".join(f"- {_prose(line)}" for line in block.lines)
    if isinstance(block, Table):
        return _table(block)
    if isinstance(block, Code):
        text = code_lines(block.text)
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
        return f"{fence}{block.language}\n{text}\n{fence}"
    summary = html.escape(printable(block.title))
    return f"<details><summary>{summary}</summary>\n\n{_table(block.table)}\n\n</details>"


def to_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_block, blocks)) + "\n"
