"""Drawn convolution, grid_sample, batch-norm, interpolate and RNN calls."""

from dataclasses import replace
from random import Random
from typing import Any

from xcompat.calls import TensorSpec
from xcompat.ops import DTYPES, OPS
from xcompat.ops.cases import changed, channels_last, repeated, with_gradients
from xcompat.ops.convolution.cases import conv_call
from xcompat.ops.norms import batch_norm_call
from xcompat.ops.rnn import rnn_call
from xcompat.ops.sampling import grid_sample_call, interpolate_call
from xcompat.search.edges import PAST_GRID_LIMIT, Draw, some_of, sometimes_odd, with_output_gradient

_CONVOLUTIONS = [op for op in OPS if op.startswith("conv")]
_CONV_EDGES = (
    *("strided", "dilated", "wide padding", "grouped", "depthwise", "channels_last", "whole input", "empty"),
    *("many samples", "many channels", "many groups", "long"),
)
_REPEATS = 131
"""Times 2^24 elements, this passes the 32-bit index limit."""


def _sometimes_one_odd(random: Random, draw: Draw, names: tuple[str, ...]) -> Draw:
    return sometimes_odd(random, draw, [(name,) for name in names])


def _sometimes_backward(random: Random, draw: Draw, output: tuple[int, ...], scale: float = 1.0) -> Draw:
    if random.random() < 0.5:
        return draw
    return draw._replace(call=with_output_gradient(with_gradients(draw.call), output, scale))


def convolution(random: Random) -> Draw:
    op, edges = random.choice(_CONVOLUTIONS), some_of(random, _CONV_EDGES)
    dims = int(op.partition("d")[0][-1])
    large = next((edge for edge in edges if edge.startswith(("many", "long"))), None)
    big = random.choice(PAST_GRID_LIMIT)
    kernel = random.choice((1, 2) if large else (1, 2, 3, 3, 4, 5)[: 8 - dims - (dims == 3)])
    options: dict[str, Any] = {
        "stride": random.choice((2, 3, 8)[: 2 if large or dims > 1 else 3]) if "strided" in edges else 1,
        "dilation": random.choice((2, 3)) if "dilated" in edges and not large else 1,
        "last": "channels_last" in edges,
    }
    reach = (kernel - 1) * options["dilation"] + 1
    fits_once = large or "whole input" in edges
    sizes = [reach + (0 if fits_once else random.choice((1, 4, 7, 12))) for _ in range(dims)]
    if large == "long":
        sizes[random.randrange(dims)] = big
    if large == "many groups":
        groups = big
    elif "grouped" in edges or "depthwise" in edges:
        groups = random.choice((2, 3, 8))
    else:
        groups = 1
    if "depthwise" in edges or large == "many groups":
        widths = [1, random.choice((1, 2))]
    else:
        widths = random.choices((1, 2) if large else (1, 3, 4, 8, 16, 33), k=2)
    if large == "many channels":
        widths[random.randrange(2)], groups = big, 1
    batch = 0 if "empty" in edges else big if large == "many samples" else random.choice((1, 2, 3))
    if "transpose" in op:
        options["padding"] = random.randint(0, (reach - 1) // 2)
        options["output_padding"] = random.randrange(max(options["stride"], options["dilation"]))
    elif "wide padding" in edges and not large:
        options["padding"] = reach + 1
    else:
        options["padding"] = random.randint(0, reach // 2) * (not large)
    shape = (batch, widths[0] * groups, *sizes)
    call = conv_call(op, random.choice(DTYPES), shape, widths[1] * groups, kernel, groups=groups, **options)
    return _sometimes_one_odd(random, Draw(call, tuple(edges)), ("input", "weight", "bias", "grad_output"))


def huge_convolution(random: Random) -> Draw:
    op = random.choice(_CONVOLUTIONS)
    sizes = {"1": (1 << 21,), "2": (2048, 1024), "3": (32, 256, 256)}[op.partition("d")[0][-1]]
    parts = ("batch", "depthwise batch", "input", "output", "depthwise sample")
    edge = f"huge {random.choice(parts)}"
    inputs, outputs = (0, 1) if "transpose" in op else (1, 0)
    axes = {
        "huge input": {"input": 1, "weight": inputs},
        "huge output": {"grad_output": 1, "weight": outputs, "bias": 0},
        "huge depthwise sample": {"input": 1, "grad_output": 1, "weight": 0, "bias": 0},
    }.get(edge, {"input": 0, "grad_output": 0})
    groups, last = 8 if "depthwise" in edge else 1, random.random() < 0.4
    call = conv_call(op, random.choice(DTYPES[1:]), (1, 8, *sizes), 8, 2, groups=groups, last=last)
    call = changed(call, "grad_output", scale=0.02) if "backward" in op else call
    if edge == "huge input":  # The bias is added once, so it does not scale with the repeats.
        call = changed(call, "bias", scale=0.0) if "bias" in call.tensors else call
        if op.endswith("weight"):
            call = replace(call, options=call.options | {"output_mask": [False, True, False]})
    if edge == "huge depthwise sample":
        call = replace(call, repeated_options=("groups",))
    return Draw(repeated(call, _REPEATS, **axes), (edge, *["channels_last"] * last))


def grid_sample(random: Random) -> Draw:
    edges = some_of(random, ("many samples", "many channels", "many points", "empty", "3D", "other modes"))
    large = next((edge for edge in edges if edge.startswith("many")), None)
    dims, big = 2 + ("3D" in edges), random.choice(PAST_GRID_LIMIT)
    batch = 0 if "empty" in edges else big if large == "many samples" else 2
    channels = random.choice((1024, 1025, big)) if large == "many channels" else 3
    points = [2] * dims
    if large == "many points":
        points[random.randrange(dims)] = big
    dtype = "float32" if large in ("many points", "many channels") else random.choice(DTYPES)
    call = grid_sample_call(dtype, (batch, channels, *[3] * dims), tuple(points), random.random() < 0.7)
    if "other modes" in edges:
        modes = {"interpolation_mode": random.randrange(5 - dims), "padding_mode": random.randrange(3)}
        call = replace(call, options=call.options | modes)
    draw = _sometimes_backward(random, Draw(call, tuple(edges)), (batch, channels, *points))
    return _sometimes_one_odd(random, draw, ("input", "grid", "gradient"))


def batch_norm(random: Random) -> Draw:
    known = ("many samples", "many channels", "long", "empty", "channels_last", "narrow parameters")
    edges = some_of(random, known)
    shape = [random.choice((4, 5)), random.choice((1, 3, 16))]
    shape += random.choices((1, 3, 4), k=random.randrange(4))
    for edge, axis in (("many samples", 0), ("many channels", 1), ("long", -1)):
        if edge in edges:
            shape = [4, 2, *[2] * (len(shape) - 2)]
            shape[axis] = random.choice((*PAST_GRID_LIMIT, 880802 if len(shape) < 4 else 65536))
    if "empty" in edges:
        shape[0] = 0
    dtype = random.choice(DTYPES)
    parameters = dtype if "narrow parameters" in edges else "float32"
    call = batch_norm_call(dtype, tuple(shape), random.random() < 0.5, parameters)
    if "channels_last" in edges:
        call = changed(call, "input", strides=channels_last(call.tensors["input"]).strides)
    draw = _sometimes_backward(random, Draw(call, tuple(edges)), tuple(shape))
    return _sometimes_one_odd(random, draw, ("input", "weight", "gradient"))


def rnn(random: Random) -> Draw:
    quick = ("many samples", "layers", "bidirectional", "odd width", "one step", "empty")
    edges = some_of(random, (*quick * 3, "many steps"))
    long, big = "many steps" in edges, random.choice(PAST_GRID_LIMIT[:4])
    steps = big if long else 1 if "one step" in edges else 5
    batch = 0 if "empty" in edges else big if "many samples" in edges and not long else 2
    width, layers, both = 5 if "odd width" in edges else 8, 1 + ("layers" in edges), "bidirectional" in edges
    cell, dtype = random.choice(("lstm", "gru", "rnn_tanh")), random.choice(DTYPES)
    draw = Draw(rnn_call(cell, dtype, steps, batch, width, layers, both), tuple(edges))
    if not long:  # The float64 gradient of a long sequence takes a minute.
        draw = _sometimes_backward(random, draw, (steps, batch, width * (1 + both)))
    return _sometimes_one_odd(random, draw, ("input", "hx", "hx.1", "params.0", "gradient"))


def huge_neighbour(random: Random) -> Draw:
    dtype, axis, last = random.choice(DTYPES[1:]), random.randrange(2), random.random() < 0.5
    op, repeats = random.choice(("batch_norm", "grid_sample", "interpolate")), _REPEATS
    axes = {"input": axis, "gradient": axis}
    if op == "batch_norm":
        output: tuple[int, ...] = (2, 8, 1024, 1024)
        call = batch_norm_call(dtype, output, random.random() < 0.5)
        axes |= dict.fromkeys(("weight", "bias", "running_mean", "running_var") * axis, 0)
    elif op == "grid_sample":
        output, repeats = (4, 512, 8, 8) if axis else (512, 4, 8, 8), 16385
        call, axes = grid_sample_call("float16", output, (8, 8), True), dict.fromkeys((*axes, "grid"), 0)
    else:
        output = (1, 16, 1024, 1024)
        call = interpolate_call(random.choice(("nearest", "bilinear")), TensorSpec((1, 16, 512, 512), dtype))
    if last:
        call = changed(call, "input", strides=channels_last(call.tensors["input"]).strides)
    draw = Draw(call, (f"huge axis {axis}", *["channels_last"] * last))
    draw = _sometimes_backward(random, draw, output, 0.1)
    return draw._replace(call=repeated(draw.call, repeats, **axes))
