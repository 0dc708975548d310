"""Keep tokens, keys and passwords out of what xcompat stores or shares."""

import functools
import os
import re
from typing import Any

_WORDS = (
    r"token|secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie|(?:api|access|private)[_-]?key"
)
_NAME = rf"(?:{_WORDS}|[_-](?:key|auth|pass|pat))"
_SECRET_NAME = re.compile(rf"{_NAME}(?![a-z])", re.I)
_SECRET_TEXT = re.compile(
    rf"""({_NAME}(?:_\w{{1,30}})?["']?(?: ?= ?|: ?)(?:(?:bearer|basic|token) )?"""
    rf"""|--[\w-]{{0,30}}(?:{_WORDS}) |\bbearer )"""
    r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s"'&]+)"""
    r"|(://)[^\s/]{1,512}(?=@)"
    r"|\b(?-i:hf_|gh[pousr]_|github_pat_|glpat-|nvapi-|sk-|xox[abp]-|AKIA|eyJ)(?=[\w-]{0,99}(?-i:[A-Z\d]))[\w.-]{16,}",
    re.I,
)


def redacted(value: Any) -> Any:
    """A JSON value with 'SECRET' for what its name, its form or a variable of this process marks as one."""
    known = [text for name, text in os.environ.items() if len(text) >= 8 and _SECRET_NAME.search(name)]
    known = [text for text in known if not os.path.isabs(text)]  # As in HF_TOKEN_PATH.

    @functools.cache
    def clean(text: str, name: str) -> str:
        if name.isupper() and _SECRET_NAME.search(name):
            return "SECRET"
        for secret in () if text.isidentifier() and text.islower() else known:  # Spare our own names.
            text = text.replace(secret, "SECRET")
        return _SECRET_TEXT.sub(r"\1\2SECRET", text)

    def walk(item: Any, name: str = "") -> Any:
        if isinstance(item, dict):
            return {key: walk(each, key) for key, each in item.items()}
        if isinstance(item, (list, tuple)):
            return [walk(each) for each in item]
        return clean(item, name) if isinstance(item, str) else item

    return walk(value)
