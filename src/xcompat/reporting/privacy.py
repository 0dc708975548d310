"""Take secrets, user names, home folders and host names out of a report, and leave its other words alone."""

import contextlib
import functools
import getpass
import json
import os
import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from xcompat.credentials import redacted
from xcompat.ops import LIBRARY_WORDS, OPS, QUIRKS

_MOST_NAMES = 200
_SLASH = r"(?:\\{0,4}/|\\{1,8}|%5C|%2F)"
_ESCAPE = r"\\{1,2}(?:u[0-9a-f]{4}|x[89a-f][0-9a-f])"
_LETTER = rf"""(?:{_ESCAPE}|(?!%5C|%2F)[^\s\\/:;,*?"'`<>|()\[\]])"""
_NAME = rf"{_LETTER}{{1,64}}(?<!\.)"
# A name of several words is known by the slash or the quote that follows it, or else by its capitals.
_LONG_NAME = (
    rf"{_LETTER}(?:{_LETTER}|[ '(),]){{0,63}}?(?<![ '.,])(?!{_ESCAPE})(?={_SLASH}|\"|'(?!\w))"
    rf"|{_NAME}(?: (?=(?-i:[A-Z][a-z])){_NAME}){{0,2}}"
)
_DRIVE = rf"(?:\b[a-z](?::|%3A)|(?:{_SLASH}(?:mnt|cygdrive))?{_SLASH}[a-z])"
_HOMES = (
    re.compile(rf"{_DRIVE}?{_SLASH}(?:Users|Documents and Settings){_SLASH}({_LONG_NAME})", re.I),
    re.compile(rf"(?:{_SLASH}(?:var|usr|export))?{_SLASH}home\d?{_SLASH}({_NAME})", re.I),
)
_ROOTS_HOME = re.compile(rf"(?<![\w.~-]){_SLASH}root(?![\w-])")
_USER_PLACES = re.compile(
    rf"""(\b(?:user|username|logname)=["']?|/media/|pytest-of-|torchinductor_)({_NAME})""", re.I
)
_URL_USER = re.compile(r"://([^\s/:@]{1,64}):[^\s/]{0,512}@")
_HOST_PLACES = re.compile(
    r"""(\b(?:host=|hostname: |(?:hostname|computername|userdomain)=)["']?|(?<![^\s"'=(])\\{2,4}(?=[\w.-]{1,253}\\))"""
    r"(\w(?:[\w.-]{0,251}\w)?)",
    re.I,
)
# Linkers write symbols with @ too.
_LOGIN = re.compile(
    r"(?<![\w.@?-])[a-z_][\w.-]{0,63}@(?!plt\b)[a-z][a-z\d-]{0,62}(?:\.[a-z\d-]{1,63}){0,8}(?![\w@])", re.I
)
_GPU_UUID = re.compile(r"\b(GPU|MIG)-(?:[0-9a-f]{8}(?:-[0-9a-f]{4,12}){0,4}|[0-9a-f]{16})\b", re.I)
_COMMON_NAMES = (
    "root admin administrator user owner guest public default test runner ubuntu debian localhost host"
)
_IDENTIFIERS = frozenset(
    {"op", "route", "dtype", "status", "case", "device", "id", "name", "runtime", "os", "api", "source"}
    | {"version", "architecture", "architectures", "provider", "quirk", "needed_by", "fallback"}
)
"""Fields that hold the stack's own names, even where a machine is named after its card."""


class Identity(NamedTuple):
    users: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    homes: tuple[str, ...] = ()


def this_machine() -> Identity:
    def variables(*names: str) -> list[str]:
        return [os.environ.get(name, "") for name in names]

    users = variables("USER", "USERNAME", "LOGNAME", "SUDO_USER")
    with contextlib.suppress(OSError, KeyError, ImportError):  # A container's user may have no name.
        users.append(getpass.getuser())
    hosts = [platform.node(), *variables("HOSTNAME", "COMPUTERNAME", "USERDOMAIN", "USERDNSDOMAIN")]
    homes = [os.path.expanduser("~"), *variables("HOME", "USERPROFILE")]
    return Identity(tuple(users), tuple(hosts), tuple(homes))


@functools.cache
def _ordinary_words() -> frozenset[str]:
    """The words of GPU logs and of our own messages. As a name, such a word gives no one away."""
    package = Path(__file__).parents[1]
    files = [package / "fixes.json", *package.glob("diagnosis/data/*.json")]
    routes = (route.name for op in OPS.values() for route in op.routes)
    quirks = (f"{quirk.problem} {quirk.evidence}" for quirk in QUIRKS)
    texts = [
        _COMMON_NAMES,
        *OPS,
        *LIBRARY_WORDS,
        *routes,
        *quirks,
        *(each.read_text("utf-8") for each in files),
    ]
    return frozenset(re.findall(r"[a-z0-9]+", re.sub(r"https?://\S+", "", " ".join(texts).lower())))


def _is_distinctive(name: str) -> bool:
    is_short = len(name) < (3 if name.isascii() else 2)
    return not (is_short or re.fullmatch(r"[\d.]+", name) or name.lower() in _ordinary_words())


def _spellings(name: str) -> set[str]:
    return {name, unquote(name), json.dumps(name)[1:-1], ascii(name)[1:-1], quote(name, errors="replace")}


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(sorted(set(patterns), key=lambda pattern: (-len(pattern), pattern))) or "(?!)"


def _as_words(names: Iterable[str]) -> re.Pattern[str]:
    distinctive = [name for name in dict.fromkeys(names) if _is_distinctive(name)][:_MOST_NAMES]
    choices = _any_of(re.escape(spelling) for name in distinctive for spelling in _spellings(name))
    return re.compile(rf"(?:(?<![a-z0-9])|(?<=%5C|%2F)|(?<=\\[nt]))(?:{choices})(?![a-z0-9])", re.I)


def _as_folders(homes: Iterable[str]) -> re.Pattern[str]:
    def pattern(home: str) -> Iterator[str]:
        on_drive = re.match("[A-Za-z]:", home)
        if parts := re.findall(r"[^\\/]+", home[2:] if on_drive else home):
            names = (f"(?:{_any_of(map(re.escape, _spellings(part)))})" for part in parts)
            yield (_DRIVE if on_drive else "") + "".join(_SLASH + name for name in names)

    choices = _any_of(each for home in homes if home != "~" for each in pattern(home))
    return re.compile(rf"(?<![\w.~-])(?:{choices})(?![\w-]|\.\w)", re.I)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


class _Scrubber:
    def __init__(self, identity: Identity, texts: Iterable[str]) -> None:
        """A saved report may come from another machine, whose names only its own text can tell."""
        users, hosts = list(identity.users), list(identity.hosts)
        for text in texts:
            users += [found[1] for home in _HOMES for found in home.finditer(text)]
            users += [found[2] for found in _USER_PLACES.finditer(text)]
            users += _URL_USER.findall(text)
            hosts += [found[2] for found in _HOST_PLACES.finditer(text)]
        users += [part for user in users for part in user.split() if " " in user and part.istitle()]
        spaced = [home for home in identity.homes if " " in home]  # Only here is it certain where they end.
        self._homes = (_as_folders(spaced), *_HOMES, _as_folders(identity.homes), _ROOTS_HOME)
        self._users = _as_words(users)
        self._hosts = _as_words([*hosts, *(host.partition(".")[0] for host in hosts)])
        self.text = functools.cache(self._text)

    def _text(self, text: str, is_prose: bool) -> str:
        for home in self._homes:
            text = home.sub("~", text)
        text = _HOST_PLACES.sub(r"\1HOST", _USER_PLACES.sub(r"\1USER", text))
        text = _LOGIN.sub("USER@HOST", _GPU_UUID.sub(r"\1-UUID", text))
        return self._users.sub("USER", self._hosts.sub("HOST", text)) if is_prose else text

    def value(self, value: Any, field: str = "") -> Any:
        if isinstance(value, str):
            return self.text(value, field not in _IDENTIFIERS)
        if isinstance(value, list):
            return [self.value(item, field) for item in value]
        if isinstance(value, dict):
            return {
                self.text(key, "/" in key or "\\" in key): self.value(item, key)
                for key, item in value.items()
            }
        return value


def scrubbed(value: Any, identity: Identity | None = None) -> Any:
    """A JSON value with '~' for home folders, 'USER' for user names and 'HOST' for host names."""
    return _Scrubber(identity or this_machine(), dict.fromkeys(_strings(value))).value(redacted(value))
