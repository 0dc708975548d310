"""Paths that a shell has mangled on their way to the command line."""

import os
from collections.abc import Sequence


def _path_at(words: Sequence[str]) -> tuple[str, int]:
    """The existing path that the first of `words` were meant to be, and how many they are."""
    for count in range(len(words), 0, -1):
        joined = " ".join(words[:count])
        # To a Windows program, the end of "C:\my app\" is an escaped quote.
        for path in (joined, joined.removesuffix('"')):
            if os.path.exists(os.path.expanduser(path)):
                return path, count
    return words[0], 1


def mended(typed: Sequence[str]) -> list[str]:
    """Rejoin a path whose spaces were not quoted, and drop a stray quote. An app's own command stays."""
    end = typed.index("--") if "--" in typed else len(typed)
    if not end or typed[0] in ("run", "check"):
        return list(typed)
    words, index = [typed[0]], 1
    while index < end:
        path, count = _path_at(typed[index:end])
        words.append(path)
        index += count
    return [*words, *typed[end:]]
