"""A document as one HTML page that runs no script and loads nothing."""

import html
from collections.abc import Iterable
from pathlib import Path

from xcompat.reporting.blocks import Block, Code, Heading, Items, Table, Words
from xcompat.reporting.markdown import code_lines, split_commands
from xcompat.text import printable

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>xcompat report</title>
<style>
{style}</style>
</head>
<body>
<main>
{body}
</main>
</body>
</html>
"""


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _prose(text: str) -> str:
    parts = enumerate(map(html.escape, split_commands(text)))
    return "".join(f"<code>{part}</code>" if index % 2 else part for index, part in parts)


def _table(table: Table) -> str:
    head = "".join(f'<th scope="col">{_escaped(column)}</th>' for column in table.columns)
    rows = ((f'<td class="{cell.tone}">{_escaped(cell.text)}</td>' for cell in row) for row in table.rows)
    body = "\n".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table></div>'


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"<h{block.level}>{_escaped(block.text)}</h{block.level}>"
    if isinstance(block, Words):
        return f'<p class="{block.tone}">{_prose(block.text)}</p>'
    if isinstance(block, Items):
        return f"<ul>{''.join(f'<li>{_prose(line)}</li>' for line in block.lines)}</ul>"
    if isinstance(block, Table):
        return _table(block)
    if isinstance(block, Code):
        return f'<pre class="{block.language}"><code>{html.escape(code_lines(block.text))}</code></pre>'
    return f"<details><summary>{_escaped(block.title)}</summary>{_table(block.table)}</details>"


def to_html(blocks: Iterable[Block]) -> str:
    """In ASCII, so that it survives a console's code page."""
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    page = _PAGE.format(style=style, body="\n".join(map(_block, blocks)))
    return page.encode("ascii", "xmlcharrefreplace").decode()
