"""The troubleshooting page: `python -m xcompat.diagnosis.manual docs/troubleshooting.md`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from xcompat.diagnosis.advice import fix_for
from xcompat.diagnosis.context import Context
from xcompat.diagnosis.knowledge import Signature, knowledge
from xcompat.fixes import entries
from xcompat.text import listing

_INTRODUCTION = """\
# Troubleshooting

Search this page for your error message, or let [`xcompat explain`](explain.md) do it: it also ranks the
causes and words the fix for your app. One message can stand under several causes. In a message, `*` and `...`
stand for text that varies. FOLDER is [your app's folder](apps.md#testing-an-apps-python).
[Handled](explain.md#the-answer) means that xcompat has a guard, a repair or another route.

Generated from `src/xcompat/diagnosis/data/` by `python -m xcompat.diagnosis.manual docs/troubleshooting.md`.
Causes and fixes are model-labelled from the linked public reports, and were not tried on an AMD card."""
_SECTIONS = {
    "fatal": "Errors",
    "warning": "Warnings that cost speed or memory",
    "harmless": "Harmless warnings",
}


def page() -> str:
    blocks = [_INTRODUCTION]
    for severity, heading in _SECTIONS.items():
        blocks.append(f"## {heading}")
        for signature in knowledge().signatures:
            if signature.severity == severity:
                blocks.extend(_entry(signature))
    return "\n\n".join(blocks) + "\n"


def _entry(signature: Signature) -> Iterator[str]:
    known = knowledge()
    yield f"### {signature.title}"
    wordings = {symptom.id: symptom.phrases for symptom in known.symptoms}
    # A symptom's other wordings are listed under the cause that is likeliest for it.
    messages = [
        phrase
        for name, weight in signature.symptoms.items()
        if weight
        for phrase in (wordings[name] if _likeliest_for(name) is signature else wordings[name][:1])
    ]
    yield "\n".join(["```text", *messages, "```"])
    if signature.needs:
        yield f"Only where {listing([known.clue_words[name] for name in signature.needs])}."
    yield signature.cause
    linux, windows = (fix_for(signature, Context(known.apps[-1], os=os)) for os in ("linux", "windows"))
    fixes = {"Fix": linux} if linux == windows else {"Fix on Linux": linux, "Fix on Windows": windows}
    sources = signature.sources or (entries()[signature.id].evidence,)
    links = ", ".join(f"<{source}>" if source.startswith("https:") else source for source in sources)
    facts = fixes | {"Handled by `configure()`": "yes" if signature.handled else "no"}
    facts |= {"Id": f"`{signature.id}`", "Evidence": links}
    yield "\n".join(f"- **{name}:** {words}" for name, words in facts.items())


def _likeliest_for(symptom: str) -> Signature:
    causes = [signature for signature in knowledge().signatures if symptom in signature.symptoms]
    return max(causes, key=lambda cause: (not cause.needs, cause.symptoms[symptom]))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8", newline="\n")
