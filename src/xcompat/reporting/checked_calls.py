"""What `check` found in an app's own calls, each with a script that needs only torch."""

import json
from collections.abc import Iterator, Sequence

from xcompat.calls import Call
from xcompat.ops import family_of, is_dispatcher_name, is_op, tolerance
from xcompat.probing.results import CheckFinding
from xcompat.records import to_json
from xcompat.reporting.blocks import Block, Code, Words
from xcompat.variables import DEFAULT_TIMEOUT

_SCRIPT = """\
# Prints "ok" on a sound stack, and exits with an error where the fault strikes. The values are random.
import faulthandler
import json

import torch

op, device = torch.ops.aten.{overload}, {device}
tensors = json.loads({tensors})
options = json.loads({options})


def tensor(spec, device, wide):
    dtype = getattr(torch, spec["dtype"])
    values = torch.randn(spec["shape"], generator=torch.Generator().manual_seed(sum(spec["shape"])))
    fills = {{"positive": values.abs() + 0.5, "sparse": values < 0.5}}
    values = fills.get(spec["fill"], values * spec["scale"]).to(dtype)
    if wide:
        return values.double() if values.is_floating_point() else values
    if spec["strides"] is None or 0 in spec["strides"]:
        return values.to(device)
    return torch.empty_strided(spec["shape"], spec["strides"], dtype=dtype, device=device).copy_(values)


def option(value, device, wide):
    if not isinstance(value, dict):
        return value
    ((kind, text),) = value.items()
    if kind != "torch":
        return torch.device(device) if kind == "device" else float(text) if kind == "float" else complex(text)
    return torch.float64 if wide and "float" in text else getattr(torch, text)


def run(device, wide=False):
    args, keywords = [], {{}}
    for parameter in op._schema.arguments:
        name = parameter.name
        listed = [tensor(spec, device, wide) for key, spec in tensors.items() if key.split(".")[0] == name]
        plain = option(options.get(name, parameter.default_value), device, wide)
        value = listed[0] if name in tensors else listed or plain
        keywords.update({{name: value}}) if parameter.kwarg_only else args.append(value)
    results = op(*args, **keywords)
    results = results if isinstance(results, (list, tuple)) else [results]
    return next(each for each in results if each is not None).cpu()


faulthandler.enable()
faulthandler.dump_traceback_later({timeout:g}, exit=True)
actual = run(device)
faulthandler.cancel_dump_traceback_later()
right = run("cpu", wide=True)
limit = {tolerance:g} * right.nan_to_num(0, 0, 0).abs().max().item()
torch.testing.assert_close(actual.to(right.dtype), right, rtol=0, atol=limit, equal_nan=True)
print("ok")
"""


def script(call: Call) -> str | None:
    """A saved report may hold any text, so all but the op's name enters as a literal."""
    function = family_of(call.op).entries.get(call.function, call.function)
    if not (is_op(call.op) and is_dispatcher_name(function) and function.isascii()):
        return None
    name, _, variant = function.removeprefix("aten::").partition(".")
    return _SCRIPT.format(
        overload=f"{name}.{variant or 'default'}",
        device=ascii(call.device),
        tensors=ascii(json.dumps(to_json(call.tensors))),
        options=ascii(json.dumps(call.options)),
        timeout=4 * DEFAULT_TIMEOUT,
        tolerance=tolerance(call),
    )


def script_for(finding: CheckFinding) -> str | None:
    return script(finding.call) if finding.blames_a_kernel else None


def blocks(findings: Sequence[CheckFinding], how_to_run: Words) -> Iterator[Block]:
    for finding in findings:
        yield Words(finding.message)
        if code := script_for(finding):
            yield from (how_to_run, Code(code, "python"))
