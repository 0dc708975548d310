"""The matrix of ops and routes and what it means, for the terminal, Markdown and HTML alike."""

from collections.abc import Iterator, Sequence

from xcompat.detection.model import Device
from xcompat.grouping import group_by
from xcompat.ops import LIBRARY_ROUTES, LIBRARY_WORDS, OPS, builtin_routes, family_of
from xcompat.policy.model import Policy
from xcompat.policy.onnx import attempt_words, offered, provider_words
from xcompat.probing.results import FAULTS, OnnxRuntime, Report, Result
from xcompat.reporting.blocks import Table, Words
from xcompat.text import capitalized, listing

LEGEND = "Each column is one way to run the operation. A dash means that it is not used."

_TORCH, _OURS = "plain torch", "substitute"
_STATUSES = {
    "ok": Words("ok", "good"),
    "slow": Words("SLOW", "doubtful"),
    "inconclusive": Words("untested", "doubtful"),
    "unsupported": Words("-", "quiet"),
}
_SHORT_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_KIND_WORDS = {op.kind: op.words for op in OPS.values()}


def status_words(status: str) -> Words:
    return _STATUSES.get(status, Words(status.upper(), "bad"))


def device_of(report: Report, name: str) -> Device:
    unlisted = Device(name, "cpu" if name == "cpu" else report.environment.runtime, name)
    return next((device for device in report.environment.devices if device.id == name), unlisted)


def is_torchs_own(result: Result, runtime: str) -> bool:
    return result.route in builtin_routes(result.op, runtime)


def _cell(results: Sequence[Result]) -> Words:
    """The worst status, with its dtypes if others are fine."""
    tried = [result for result in results if result.status != "unsupported"]
    bad = [each for each in tried if each.status in FAULTS] or [each for each in tried if each.status != "ok"]
    if not bad:
        return status_words("ok" if tried else "unsupported")
    worst = status_words(min(bad, key=lambda result: result.status == "slow").status)
    dtypes = dict.fromkeys(_SHORT_DTYPES[each.dtype] for each in bad)
    limits = f" {'/'.join(dtypes)}" if len(dtypes) < len({each.dtype for each in tried}) else ""
    return Words(worst.text + limits, worst.tone)


def _column(result: Result, runtime: str) -> str:
    if not is_torchs_own(result, runtime):
        return _OURS
    if result.route == LIBRARY_ROUTES[runtime]:
        return LIBRARY_WORDS[result.route]
    return _TORCH if result.route == builtin_routes(result.op, runtime)[-1] else result.route


def _cells(results: Sequence[Result], columns: Sequence[str], runtime: str) -> list[Words]:
    listed = group_by(results, lambda result: _column(result, runtime))
    replaced = {(each.op, each.dtype) for each in listed[_OURS] if each.status == "ok"}
    # One working replacement is enough.
    listed[_OURS] = [
        each for each in listed[_OURS] if each.status == "ok" or (each.op, each.dtype) not in replaced
    ]
    return [_cell(listed[column]) for column in columns]


def _is_sound(cells: Sequence[Words]) -> bool:
    return all(cell.tone in ("good", "quiet") for cell in cells)


def _rows(results: list[Result], columns: list[str], runtime: str, brief: bool) -> Iterator[list[Words]]:
    kinds = group_by(results, lambda result: OPS[result.op].kind.partition("_backward")[0])
    others = []
    for kind, listed in kinds.items():
        name, together = Words(capitalized(_KIND_WORDS[kind])), _cells(listed, columns, runtime)
        forward = _cells([each for each in listed if "backward" not in each.op], columns, runtime)
        backward = _cells([each for each in listed if "backward" in each.op], columns, runtime)
        if brief and _is_sound(together) and family_of(listed[0].op).rank is None:
            others.append(listed)
        elif _is_sound(together) or forward == backward or all(cell.tone == "quiet" for cell in backward):
            yield [name, *together]
        else:
            yield [name, *forward]
            yield [Words("... in training"), *backward]
    if others:
        rest = [result for listed in others for result in listed]
        yield [Words(f"Other operations ({len(others)})"), *_cells(rest, columns, runtime)]


def matrices(report: Report, brief: bool = False) -> dict[str, Table]:
    """By device; devices with the same verdicts share one. `brief` folds sound minor ops into one row."""
    by_device = group_by(report.results, lambda result: result.device)
    alike = group_by(by_device, lambda name: tuple((*it.subject[1:], it.status) for it in by_device[name]))
    tables = {}
    for names in alike.values():
        results, runtime = by_device[names[0]], device_of(report, names[0]).runtime
        present = dict.fromkeys(_column(result, runtime) for result in results)
        columns = sorted(present, key=lambda column: (column == _OURS, column == _TORCH))
        rows = list(_rows(results, columns, runtime, brief))
        tables[", ".join(names)] = Table(["Operation", *columns], rows)
    return tables


def onnx_line(report: Report) -> str:
    """Empty where onnxruntime is absent or cannot be imported."""
    runtime = report.onnxruntime
    if runtime is None or runtime.failure:
        return ""
    working = listing([attempt_words(each) for each in offered(runtime)]) or "no provider"
    skipped = [provider_words(each.provider) for each in runtime.attempts if each.status == "unsupported"]
    untested = f" Not tested: {listing(skipped)}." if skipped else ""
    return f"onnxruntime {runtime.version} works on {working}.{untested}"


def verdict(report: Report, policy: Policy) -> Words:
    if policy.stranded:
        return Words("Some operations have no working route.", "bad")
    if not report.results:
        return Words("Nothing could be tested.", "bad")
    if policy.allows_a_fault:
        return Words("Your settings allow a faulty kernel, so an app may crash or go wrong.", "bad")
    if not report.settled:
        return Words("The test is incomplete.", "doubtful")
    if any(each.is_unmended_fault for each in report.check_findings):
        return Words("A kernel has failed in an app, and xcompat found no way around it.", "bad")
    if any(result.status in FAULTS for result in report.results):
        return Words("Some kernels are faulty, and xcompat has a way around each.", "good")
    if any(decision.source == "learned" for decision in policy.decisions):
        return Words(
            "The tests pass, but a kernel has failed in an app. xcompat has a way around it.", "good"
        )
    onnx = report.onnxruntime or OnnxRuntime()
    if report.environment.findings or onnx.failure or any(each.status in FAULTS for each in onnx.attempts):
        return Words("torch passed every test, but the installation has a problem.", "doubtful")
    if any(each.blames_a_kernel for each in report.check_findings):
        return Words("The tests pass, but a kernel has failed in an app, and no route is stored.", "doubtful")
    if report.check_findings:
        return Words(
            "Every test passed. An earlier check found bad numbers that no kernel is to blame for.", "good"
        )
    return Words(
        "Every test passed. They are small calls of the common ops: for a black or noisy image, "
        "start the app with `xcompat check -- COMMAND`.",
        "good",
    )
