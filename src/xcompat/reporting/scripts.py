"""A standalone torch script that exits with 0 unless one fault strikes."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace

from xcompat.calls import Call
from xcompat.detection.model import Device
from xcompat.ops import builtin_routes, cases_for, family_of, library_flag, routes_of, tolerance
from xcompat.probing.results import Result
from xcompat.probing.slowness import MEASURE_WORDS
from xcompat.reporting.snippets import function_lines, input_lines
from xcompat.text import printable, shorten
from xcompat.variables import DEFAULT_TIMEOUT

_SLOW_SMALL_CALL = 0.002

_SURVIVE = """\
for _ in range(2):
    results = [x.cpu() for x in run(**inputs)]"""
_COMPARE = """\
wide = {{name: x.to("cpu", torch.promote_types(x.dtype, torch.float64)) for name, x in inputs.items()}}
{reference}
for _ in range(10):  # The fault may come and go.
    for actual, right in zip(run(**inputs), expected, strict=True):
        limit = {tolerance:g} * max(right.abs().max().item(), 0.1)
        torch.testing.assert_close(actual.to(right), right, rtol=0, atol=limit)"""
_TIME = """\
readings = []
for n in range(6):
    inputs = make_inputs({step})
{wait}    start = time.perf_counter()
    run(**inputs)
{wait}    readings.append((time.perf_counter() - start) * 1000)
fastest = min(readings[1:])
print(f"{what} takes {{fastest:.2f}} ms")
{verdict}"""
_WEIGH = """\
run(**inputs)
torch.cuda.reset_peak_memory_stats(device)
before = torch.cuda.memory_allocated(device)
run(**inputs)
peak = (torch.cuda.max_memory_allocated(device) - before) / 2**20
print(f"a call takes {{peak:.0f}} MiB")
assert peak < {limit:.3g}, "too much memory"  # A third of what was seen."""


def call_for(result: Result, device: Device) -> Call | None:
    """The call that showed the fault; the most common one where the result names none."""
    cases = cases_for(result.op, result.dtype, result.device, device.name)
    if result.status == "slow" and device.runtime != "cpu" and (result.seconds or 0) < _SLOW_SMALL_CALL:
        large = family_of(result.op).timed_case(result.op, result.dtype)
        if large is not None:
            return replace(large, device=result.device)
    return cases.get(result.case) or next(iter(cases.values()), None)


def _within(context: str, code: str) -> str:
    return f"with {context}:\n{textwrap.indent(code, '    ')}" if context else code


def _check(result: Result, call: Call, reference_backend: str) -> str:
    if result.status == "wrong":
        reference = _within(reference_backend, "expected = run(**wide)")
        return _COMPARE.format(reference=reference, tolerance=tolerance(call))
    if result.status == "hang":
        waited = result.reading.value if result.reading else DEFAULT_TIMEOUT
        deadline = f"faulthandler.dump_traceback_later({waited:g}, exit=True)"
        return f"{deadline}\n{_SURVIVE}\nfaulthandler.cancel_dump_traceback_later()"
    if result.status != "slow":
        return _SURVIVE
    reading = result.reading
    if reading and reading.measure == "peak":
        return _WEIGH.format(limit=reading.value / 2**20 / 3)
    verdict = "# This report holds no reading to test against: compare the time with its words above."
    if reading:
        verdict = f'assert fastest < {reading.value * 1000 / 3:.3g}, "too slow"  # A third of what was seen.'
    wait = "" if call.device == "cpu" else "    torch.cuda.synchronize(device)\n"
    what = MEASURE_WORDS["new_shape" if _grows(result) else "steady"]
    return _TIME.format(step="n" * _grows(result), wait=wait, what=what, verdict=verdict)


def _grows(result: Result) -> bool:
    """Without a reading too, since the time of a new shape includes that of a call."""
    return result.status == "slow" and (not result.reading or result.reading.measure == "new_shape")


def _imports(code: str) -> list[str]:
    uses = {
        "faulthandler.": "import faulthandler",
        "time.perf_counter": "import time",
        "torch.": "\nimport torch",
        "F.": "import torch.nn.functional as F",
        "torchvision.": "import torchvision",
        "sdpa_kernel": "from torch.nn.attention import SDPBackend, sdpa_kernel",
    }
    return [line for use, line in uses.items() if use in code]


def _comment(text: str) -> str:
    return "# " + shorten(printable(text), 200).encode("ascii", "backslashreplace").decode()


def script(result: Result, call: Call, torch_version: str, notes: Sequence[str] = ()) -> str:
    """`notes` may be any text; they go below the two lines in which Python looks for an encoding."""
    setup = ["faulthandler.enable()", "torch.manual_seed(0)", f'device = torch.device("{call.device}")']
    family, runtime = family_of(call.op), "cpu" if call.device == "cpu" else "cuda"
    plainest = builtin_routes(call.op, runtime)[-1]
    backend, reference_backend = (family.selector(each, torch_version) for each in (result.route, plainest))
    if any(route.flag == library_flag(runtime) for route in routes_of(call.op, runtime)):
        library = "mkldnn" if runtime == "cpu" else "cudnn"
        setup.append(f"torch.backends.{library}.enabled = {result.route != plainest}")
    make_inputs = input_lines(call, result.route, family.grown(call, 1) if _grows(result) else None)
    check = _within(backend, _check(result, call, reference_backend))
    first = [] if "make_inputs" in check else ["inputs = make_inputs()"]
    parts = (setup, make_inputs, function_lines(call, result.route), [*first, check, 'print("ok")'])
    code = "\n\n\n".join("\n".join(part) for part in parts)
    head = ['# Prints "ok" on a sound stack, and exits with an error where the fault strikes.', "#"]
    return "\n".join([*head, *map(_comment, notes), *_imports(code), "", code, ""])
