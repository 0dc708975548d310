"""torch's own OpInfo samples on a forced route, against stock torch and float64.

Each sample runs as given, with gaps in memory, and channels-last: forward twice, since the second call takes
a shortcut, and backward. Compared are errors, shapes, dtypes, strides, values, and operands changed in place.
"""

import contextlib
import functools
import itertools
import re
import warnings
from unittest import mock

import pytest
import torch
from support.policies import routed_by
from support.reports import CPU, NVIDIA, report
from torch.utils._pytree import tree_flatten, tree_map

from xcompat import decide
from xcompat.calls import Call
from xcompat.ops import LIBRARY, LIBRARY_ROUTES, OPS, builtin_routes, routes_of, tolerance
from xcompat.policy.settings import from_arguments
from xcompat.routing import recovery

_FUNCTIONAL = "nn.functional."
SAMPLES = {
    **{f"conv{kind}{dims}d": f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)},
    "sdpa": "scaled_dot_product_attention|multi_head_attention_forward",
    "batch_norm": "batch_norm|instance_norm",
    "group_norm": "group_norm",
    "grid_sample": "grid_sample",
    "interpolate": r"interpolate\..*",
    "linear": "linear|addmm",
    "matmul": "matmul|mm|bmm|baddbmm",
    "topk": "topk",
    "stft": "i?stft",
    "fft": r"fft\.i?[rh]?fft[2n]?",
}
"""For each op, the names of the OpInfos that reach it. torch has none for recurrent layers or nms."""
_LAYOUTS = {
    "as given": lambda tensor: tensor,
    "with gaps": lambda tensor: torch.stack([tensor, tensor], -1)[..., 1] if tensor.dim() else tensor,
    "channels last": lambda tensor: (
        tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor
    ),
}


def _infos(names):
    pytest.importorskip("expecttest", reason="torch's OpInfo samples need expecttest")
    allowed = torch.backends.__allow_nonbracketed_mutation_flag
    from torch.testing._internal.common_methods_invocations import op_db

    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = (
        allowed  # It freezes them.
    )
    return [info for info in op_db if re.fullmatch(names, info.full_name.removeprefix(_FUNCTIONAL))]


def _tensors(value):
    return [each for each in tree_flatten(value)[0] if isinstance(each, torch.Tensor)]


def _widened(tensor):
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float64) if inexact else tensor.dtype)


def _evaluate(info, sample, change):
    """For each phase its tensors, or the exception that ended it."""

    def fresh(value):
        if not isinstance(value, torch.Tensor):
            return value
        return change(value.detach().clone()).detach().requires_grad_(value.requires_grad)

    def call():
        args, kwargs = tree_map(fresh, ((sample.input, *sample.args), sample.kwargs))
        return _tensors((args, kwargs)), _tensors(info.op(*args, **kwargs))

    found, phase = {}, "forward"
    try:
        with torch.no_grad():
            operands, found[phase] = call()
            found["operands"], found["again"] = operands, call()[1]
        phase = "backward"
        sources, outputs = ([each for each in listed if each.requires_grad] for listed in call())
        if sources and outputs:
            seeded = torch.Generator().manual_seed(1)
            incoming = [(torch.randint(-8, 9, each.shape, generator=seeded) / 8).to(each) for each in outputs]
            gradients = torch.autograd.grad(outputs, sources, incoming, allow_unused=True)
            pairs = zip(gradients, sources, strict=True)
            found[phase] = [torch.zeros_like(source) if each is None else each for each, source in pairs]
    except Exception as error:
        found[phase] = error.with_traceback(None)
    return found


def _error(tensor, right):
    tensor, right = _widened(tensor.detach()), _widened(right.detach())
    if right.dtype == torch.bool:
        return float(not torch.equal(tensor, right))
    finite = right.isfinite()
    if not finite.any():
        return 0.0
    gap = (tensor[finite] - right[finite]).abs().max() / right[finite].abs().max().clamp(min=0.1)
    return float(gap.nan_to_num(torch.inf))


def _strides(tensor):
    if tensor.layout != torch.strided:
        return tensor.layout
    return [
        step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()
    ]


def _differences(found, stock, exact, allowed):
    for phase, expected in stock.items():
        got = found.get(phase)
        if isinstance(expected, Exception) or isinstance(got, Exception):
            gains_a_gradient = phase == "backward" and not isinstance(got, Exception)
            if repr(got)[:80] != repr(expected)[:80] and not gains_a_gradient:
                yield f"{phase}: {got!r:.200} in place of {expected!r:.200}"
            return
        truths = exact.get(phase) if isinstance(exact.get(phase), list) else expected
        for ours, theirs, truth in zip(got, expected, truths, strict=True):
            if (ours.shape, ours.dtype, ours.device) != (theirs.shape, theirs.dtype, theirs.device):
                yield f"{phase}: {ours.shape} {ours.dtype} in place of {theirs.shape} {theirs.dtype}"
            elif phase != "backward" and _strides(ours) != _strides(theirs):
                yield f"{phase}: strides {ours.stride()} in place of {theirs.stride()} for {ours.shape}"
            elif allowed is not None and _error(ours, truth) > max(allowed, 4 * _error(theirs, truth)):
                yield f"{phase}: off by {_error(ours, truth):.2g}, and stock by {_error(theirs, truth):.2g}"


def _is_random(info, sample):
    return sample.kwargs.get("dropout_p") or (
        "multi_head" in info.name and len(sample.args) > 9 and sample.args[9]
    )


@functools.lru_cache(maxsize=1)
def _cases(op, names, device, dtypes, most):
    cases = []
    for info in _infos(names):
        for dtype in (each for each in dtypes if getattr(torch, each) in info.supported_dtypes(device)):
            torch.manual_seed(0)
            samples = list(info.sample_inputs(device, getattr(torch, dtype), info.supports_autograd))
            for sample in samples[:: -(-len(samples) // most) if most else 1]:
                if op == "topk":  # Among ties, several gradients are right.
                    distinct = torch.randperm(sample.input.numel()).view(sample.input.shape) - 125
                    sample.input = distinct.to(sample.input).requires_grad_()
                exact = _evaluate(info, sample, _widened)
                allowed = (
                    None if _is_random(info, sample) else tolerance(Call(op, "", dtype, {}, device=device))
                )
                cases += [(info, sample, layout, exact, allowed) for layout in _LAYOUTS]
        for invalid in info.error_inputs(device) if info.error_inputs_func else ():
            cases.append((info, invalid.sample_input, "as given", {}, None))
    return [(*case, _evaluate(case[0], case[1], _LAYOUTS[case[2]])) for case in cases]


def routes(op, device):
    """None stands for the guards alone. Any other is forced."""
    runtime = "cuda" if device == "cuda" else "cpu"
    own = builtin_routes(op, runtime)
    return [None, *(route.name for route in routes_of(op, runtime) if [route.name] != own)]


@contextlib.contextmanager
def _forced(op, route, device):
    machine = report(devices=(NVIDIA if device == "cuda" else CPU,), torch=str(torch.__version__))
    name = LIBRARY if route == LIBRARY_ROUTES[device] and op != "sdpa" else route
    pattern = f"{op}*" if f"{op}_backward_data" in OPS else op
    settings = from_arguments(routes={pattern: name} if route else {})
    with (
        routed_by(decide(machine, settings), fast=True),
        mock.patch.object(recovery, "attempt", wraps=recovery.attempt) as attempts,
    ):
        yield attempts


def mismatches(op, route, device, dtypes, most=None, names=None):
    """How the route differs from stock torch, over at most `most` samples of each OpInfo and dtype."""
    found, ran = [], set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = _cases(op, names or SAMPLES[op], device, dtypes, most)
        with _forced(op, route, device) as attempts:
            for info, sample, layout, exact, allowed, stock in cases:
                differences = _differences(_evaluate(info, sample, _LAYOUTS[layout]), stock, exact, allowed)
                found += [
                    f"{info.full_name}, {layout}: {each} on {sample.summary():.400}" for each in differences
                ][:1]
                ran |= {call.args[1] for call in attempts.call_args_list}
                attempts.reset_mock()
    has_half = any(case[1].input.dtype in (torch.float16, torch.bfloat16) and case[3] for case in cases)
    must_run = has_half if route == "float32" else route not in (None, *builtin_routes(op, device))
    if must_run and route not in ran and any(case[3] for case in cases):
        found.append(f"no sample took {route}")
    return found


def samples(device, dtype, share, most):
    """The first `most` of one in `share` of all OpInfos."""
    kind = getattr(torch, dtype)
    torch.manual_seed(0)
    for info in _infos("(?!jiterator).*")[::share]:
        if kind in info.supported_dtypes(device):
            needs_grad = kind.is_floating_point and kind in info.supported_backward_dtypes(device)
            yield from (
                (info, each) for each in itertools.islice(info.sample_inputs(device, kind, needs_grad), most)
            )


def alarms(device, dtype, share, most):
    """What `check` says of healthy kernels or changes in their calls, and how many calls it compared."""
    from xcompat import check
    from xcompat.checking.mending import Mender

    found = []

    def note(mender, attempt, finding, *_):
        found.append(finding.message)
        return []

    with warnings.catch_warnings(), mock.patch.object(Mender, "_mend", note):
        warnings.simplefilter("ignore")
        drawn = list(samples(device, dtype, share, most))

        def outcomes():
            for info, sample in drawn:
                torch.manual_seed(0)
                yield _evaluate(info, sample, _LAYOUTS["as given"])

        stock = list(outcomes())
        with check() as result:
            checked = list(outcomes())
        for (info, _), ours, theirs in zip(drawn, checked, stock, strict=True):
            found += (f"{info.full_name}: {each}" for each in _differences(ours, theirs, {}, None))
    slips = [f"{reason}: {ops}" for reason, ops in result.unchecked.items() if "failed" in reason]
    return found + slips, result.compared
