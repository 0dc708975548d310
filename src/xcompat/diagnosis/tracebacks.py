"""Errors that no phrase knows, told by the package that their traceback ends in."""

from __future__ import annotations

import re
from collections.abc import Iterator

from xcompat.diagnosis.knowledge import Package, knowledge
from xcompat.diagnosis.matching import Hit, error_lines, is_known
from xcompat.diagnosis.normalising import Page

_FRAME = re.compile(
    r'File "(?P<path>[^"]{1,400})", line \d+,? in (\S+)|^(?P<boxed>\S.{0,300}\.py):\d+ in (\S+)'
)
# Frames that only pass a call on.
_PLUMBING = re.compile(
    r"<frozen|importlib|/ctypes/|/subprocess\.py|/contextlib\.py|/torch/(?:_ops|_compile|_library/|library"
    r"|_dynamo/(?:eval_frame|external_utils)|autograd/|utils/_contextlib|nn/modules/module)"
)
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_BEFORE_THE_FRAMES = re.compile(r"Traceback \(most|^[\w.]+(?:Error|Exception):")
_CHILD_FAILED = re.compile("CalledProcessError|ChildFailedError")
_MISSING = re.compile(r"No module named '?([\w.]+)")
_APPS_MISTAKE = re.compile(r"(?i)out ?of ?memory|shape|size of tensor|size mismatch|same device|device-side")
_LONGEST_TRACEBACK, _LONGEST_CHAIN = 400, 4


def package_hits(page: Page, hits: list[Hit]) -> list[Hit]:
    """For the log's last error and those that led to it. Earlier ones are mostly of optional packages."""
    for number in _last_errors(page):
        if is_known(page, number, hits):
            break
        if (found := _blamed(page, number)) and not _APPS_MISTAKE.search(page.lines[number]):
            package, symptom = found
            clue = "in-xformers" if package.id == "xformers" else "in-fused"
            return [Hit(symptom, page.start_of(number), page.start_of(number + 1), frozenset([clue]))]
    return []


def package_at(page: Page, hit: Hit) -> Package | None:
    """The one that the message names, else the one that its traceback ends in."""
    number = page.line_at(hit.start)
    if found := _blamed(page, number):
        return found[0]
    words = re.sub(r"[\s_-]", "", page.lines[number][:400].lower())
    named = (
        package
        for package in knowledge().packages
        if package.call and any(module.replace("_", "") in words for module in package.modules)
    )
    return next(named, None)


def _last_errors(page: Page) -> Iterator[int]:
    later = None
    for _, number in zip(range(_LONGEST_CHAIN), error_lines(page), strict=False):
        is_relayed = later and _CHILD_FAILED.search(page.lines[later][:400])
        if later and not (is_relayed or any(line.startswith(_CHAINED) for line in page.lines[number:later])):
            return
        yield (later := number)


def _blamed(page: Page, number: int) -> tuple[Package, str] | None:
    if missing := _MISSING.search(page.lines[number][:400]):
        package = _package_of(f"-packages/{missing[1].replace('.', '/')}/")
        if package and "." not in missing[1]:
            return package, "package-missing"
        if package is None or package.id in ("torch", "torchvision"):  # Apps outlive their private modules.
            return None
        return package, package.load
    path, function = _innermost_frame(page, number)
    package = _package_of(path)
    if package is None:
        return None
    is_loading = function == "<module>" or re.search(r"^_*load|_extension|_init_dll|preload", function)
    if package.id == "torch" and not re.search(r"/(?:torch|rocm_sdk)/(?:__init__|_rocm_init)", path):
        return None
    symptom = package.load if is_loading else package.call
    return (package, symptom) if symptom else None


def _innermost_frame(page: Page, number: int) -> tuple[str, str]:
    for line in reversed(page.lines[max(number - _LONGEST_TRACEBACK, 0) : number]):
        if _BEFORE_THE_FRAMES.search(line[:200]):
            break
        if frame := _FRAME.search(line[:600]):
            path = (frame["path"] or frame["boxed"]).replace("\\", "/")
            if not _PLUMBING.search(path):
                return path, frame[2] or frame[4]
    return "", ""


def _package_of(path: str) -> Package | None:
    packages = knowledge().packages
    return next(
        (each for each in packages if any(f"-packages/{name}/" in path for name in each.modules)), None
    )
