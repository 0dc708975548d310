"""The text of "Copy report": that of `xcompat report`, with what the panel has seen."""

from collections.abc import Iterable
from dataclasses import replace

from xcompat.panel.sentences import Notice
from xcompat.pipeline.assessment import Assessment
from xcompat.pipeline.configure import Configuration
from xcompat.reporting import sources
from xcompat.reporting.blocks import Block, Heading, Items, Words, section
from xcompat.reporting.document import document
from xcompat.reporting.markdown import to_markdown
from xcompat.reporting.privacy import scrubbed
from xcompat.store import routes


def report_text(configuration: Configuration, notices: Iterable[Notice]) -> str:
    """From what is stored: it starts no probe."""
    blocks: list[Block] = [Heading("xcompat report", 1), Words(scrubbed(configuration.standing.detail))]
    if configuration.report and configuration.stack:
        report = replace(configuration.report, check_findings=routes.findings(configuration.stack))
        blocks = document(sources.from_probe(Assessment(report, configuration.policy)))
    seen = scrubbed([" ".join([f"{each.title}.", *each.lines, *each.details]) for each in notices])
    return to_markdown([*blocks[:2], *section("Seen in the app", Items(seen)), *blocks[2:]])
