"""The user's overrides, from xcompat.ini or from arguments."""

from __future__ import annotations

import difflib
import fnmatch
import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from xcompat.errors import UsageError
from xcompat.ops import DTYPES, FLAGS, LIBRARY, LIBRARY_ROUTES, OPS, OVERLOADS, QUIRKS, routes_of
from xcompat.policy.model import STOCK
from xcompat.store import settings_file
from xcompat.text import decode, shorten

_SECTIONS = ("routes", "guards", "repairs", "flags", "options")
_QUOTES_AND_INVISIBLES = "[\"'\u2018\u2019\u201c\u201d\u201e\ufeff\u200b-\u200f\u2060\x00\x1a]"
_OPTIONS = ("keep_library_on", "tuned")
_ON = ("on", "yes", "true", "1")
_OFF = ("off", "no", "false", "0")
DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"} | {name: name for name in DTYPES}
_FOLLOW_FLOAT32 = {"float64": "float32", "fp64": "fp32"}


@dataclass(frozen=True)
class RouteSetting:
    ops: tuple[str, ...]
    route: str
    dtype: str | None = None
    device: str | None = None

    def covers(self, device: str, op: str, dtype: str) -> bool:
        return op in self.ops and self.dtype in (None, dtype) and self.device in (None, device)

    def route_on(self, runtime: str) -> str:
        return LIBRARY_ROUTES[runtime] if self.route == LIBRARY else self.route


@dataclass(frozen=True)
class Settings:
    routes: tuple[RouteSetting, ...] = ()
    """Later ones win."""
    guards: dict[str, bool] = field(default_factory=dict)
    repairs: dict[str, bool] = field(default_factory=dict)
    flags: dict[str, bool | None] = field(default_factory=dict)
    """None leaves a flag as it is."""
    options: dict[str, bool] = field(default_factory=dict)
    file: str = field(default="", compare=False)

    def plus(self, other: Settings) -> Settings:
        return Settings(
            self.routes + other.routes,
            self.guards | other.guards,
            self.repairs | other.repairs,
            self.flags | other.flags,
            self.options | other.options,
            self.file or other.file,
        )


def _one_of(word: str, known: Collection[str], what: str, synonyms: Mapping[str, str] = {}) -> str:
    if word not in known:
        close = [each for each in known if each.startswith(f"{word}.")]
        close += (synonyms[each] for each in fnmatch.filter(synonyms, word and f"{word}*"))
        close += difflib.get_close_matches(word, known, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(sorted(known))}."
        raise UsageError(f"{shorten(word, 60)!r} is not {what}. {hint}")
    return word


def _switch(word: str) -> bool:
    return _one_of(word, _ON + _OFF, "on or off") in _ON


def _switches(pattern: str, word: str, ids: list[str], what: str) -> dict[str, bool]:
    return dict.fromkeys(fnmatch.filter(ids, pattern) or [_one_of(pattern, ids, what)], _switch(word))


def _route_names(op: str) -> set[str]:
    names = {route.name for runtime in LIBRARY_ROUTES for route in routes_of(op, runtime)}
    return names | {STOCK} | ({LIBRARY} if any(route.name == LIBRARY for route in OPS[op].routes) else set())


def _op_synonyms() -> dict[str, str]:
    """People know an op by torch's function, or by its words on the probe's screen."""
    functions = {
        re.split(r"::_?|\.", function)[1]: each.ops[0]
        for each in OVERLOADS
        for function in each.functions
        if each.ops[0] in OPS
    }
    return functions | {op.words.lower(): op.name for op in OPS.values() if op.variant == 0}


def _route_setting(subject: str, route: str) -> RouteSetting:
    pattern, *limits = subject.replace(",", " ").split() or [""]
    ops = [name for name, op in OPS.items() if fnmatch.filter([name, op.follows or name], pattern)]
    if not ops:
        _one_of(pattern, OPS, "an op", _op_synonyms())
    _one_of(route, set().union(*map(_route_names, ops)), f"a route of {pattern}")
    devices = [word for word in limits if re.fullmatch(r"cpu|cuda:\d+", word)]
    others = [word for word in limits if word not in devices]
    for word in others:
        if re.match(r"cuda|gpu|rocm|hip|zluda|\d", word):
            raise UsageError(
                f"{shorten(word, 60)!r} does not name one device. Write '{pattern} cuda:0 = {route}' for the "
                "first GPU, also an AMD one, or leave the device out to mean all."
            )
    dtypes = [
        DTYPE_NAMES[_one_of(word, DTYPE_NAMES, "a dtype or a device", _FOLLOW_FLOAT32)] for word in others
    ]
    if len(devices) > 1 or len(dtypes) > 1:
        raise UsageError(f"{shorten(subject, 60)!r} names several dtypes or devices. Give each its own line.")
    having = tuple(op for op in ops if route in _route_names(op))
    return RouteSetting(having, route, next(iter(dtypes), None), next(iter(devices), None))


def entry(section: str, name: str, value: object) -> Settings:
    """The settings that one line, or one item of an argument, stands for."""
    name, word = str(name).strip().lower(), str(value).strip().lower()
    if section == "routes":
        return Settings(routes=(_route_setting(name, word),))
    if section == "guards":
        return Settings(guards=_switches(name, word, [quirk.id for quirk in QUIRKS], "a guard"))
    if section == "repairs":
        from xcompat.probing.repairs import candidates

        return Settings(repairs=_switches(name, word, [each.id for each in candidates()], "a repair"))
    if section == "flags":
        flag = _one_of(name, FLAGS, "a flag")
        return Settings(flags={flag: None if word in (STOCK, "none") else _switch(word)})
    return Settings(options={_one_of(name, _OPTIONS, "an option"): _switch(word)})


def from_arguments(**sections: Mapping[str, object] | None) -> Settings:
    settings = Settings()
    for section, items in sections.items():
        if not isinstance(items, Mapping | None):
            raise UsageError(f"`{section}` must be a dict of names and values, not {type(items).__name__}.")
        for name, value in (items or {}).items():
            settings = settings.plus(entry(section, name, value))
    return settings


def parse(text: str, origin: str) -> Settings:
    """configparser would refuse repeated lines, join indented ones, and not say which line holds a bad value."""
    settings, section = Settings(file=origin), None
    # Chinese and Japanese keyboards type full-width brackets and signs, which this makes plain.
    for number, raw in enumerate(re.split(r"\r*\n|\r", unicodedata.normalize("NFKC", text)), 1):
        line = re.sub(_QUOTES_AND_INVISIBLES, "", re.split("[#;]", raw, maxsplit=1)[0]).strip()
        try:
            if heading := re.fullmatch(r"\[(.*)\]", line):
                section = _one_of(heading[1].strip().lower(), _SECTIONS, "a section")
            elif line:
                name, equals, value = line.partition("=") if "=" in line else line.rpartition(":")
                if not equals or section is None:
                    raise UsageError("Write 'name = value' under a heading such as [routes].")
                settings = settings.plus(entry(section, name, value))
        except UsageError as problem:
            raise UsageError(f"{origin}, line {number}: {problem}") from None
    return settings


def from_source(source: settings_file.Source) -> Settings:
    file, data = source
    return parse(decode(data), file)


def load(path: str | os.PathLike[str] | None = None) -> Settings:
    return from_source(settings_file.read(path))
