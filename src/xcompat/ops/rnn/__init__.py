"""LSTM, GRU and plain recurrent layers."""

from dataclasses import replace

from xcompat.calls import Call, TensorSpec
from xcompat.ops.cases import changed
from xcompat.ops.family import (
    GPUS,
    LAST_RESORTS,
    NATIVE,
    ON_LIBRARY,
    SEEN_ON_H200,
    Family,
    Overloads,
    Quirk,
    RouteSpec,
    with_backward,
)

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_ROUTES = (
    ON_LIBRARY._replace(slow_to_start=True),
    NATIVE._replace(rebuilt_as="stepwise"),
    RouteSpec("stepwise", "one time step after another"),
)


def rnn_call(
    cell: str,
    dtype: str,
    steps: int,
    batch: int,
    width: int = 16,
    layers: int = 1,
    bidirectional: bool = False,
) -> Call:
    ways, rows = 1 + bidirectional, _GATES[cell] * width
    state = TensorSpec((layers * ways, batch, width), dtype, scale=0.5)
    tensors = {"input": TensorSpec((steps, batch, width), dtype)}
    tensors |= {"hx.0": state, "hx.1": state} if cell == "lstm" else {"hx": state}
    shapes = [
        shape
        for index in range(layers * ways)
        for shape in ((rows, width * (ways if index >= ways else 1)), (rows, width), (rows,), (rows,))
    ]
    tensors |= {
        f"params.{n}": TensorSpec(shape, dtype, scale=0.5 / width**0.5) for n, shape in enumerate(shapes)
    }
    options = {"has_biases": True, "num_layers": layers, "dropout": 0.0, "train": True}
    options |= {"bidirectional": bidirectional, "batch_first": False}
    return Call("rnn", f"aten::{cell}.input", dtype, tensors, options)


def _cases(op: str, dtype: str, card: str) -> dict[str, Call]:
    return {"LSTM": rnn_call("lstm", dtype, 4, 2, bidirectional=True), "GRU": rnn_call("gru", dtype, 4, 2)}


def _reproducer(call: Call, route: str) -> str:
    layer, state = ("LSTM", "(hx_0, hx_1)") if "lstm" in call.function else ("GRU", "hx")
    sizes = f"{call.tensors['input'].shape[-1]}, {call.tensors['params.1'].shape[-1]}"
    options = ", ".join(f"{name}={call.options[name]}" for name in ("num_layers", "bidirectional"))
    lines = ["torch.manual_seed(1)", f"rnn = torch.nn.{layer}({sizes}, {options}).to(input)"]
    lines += ["sources += rnn.parameters()"] * call.tensors["input"].needs_grad
    return "\n".join([*lines, f"rnn(input, {state})[0]"])


def _replayable(call: Call) -> Call | None:
    """With weights small enough that rounding does not grow. The values of `batch_sizes` shape a call."""
    for name in filter(lambda each: each.startswith("params."), call.tensors):
        call = changed(call, name, scale=max(call.tensors[name].shape[-1], 1) ** -0.5)
    return None if "batch_sizes" in call.tensors else replace(call, options=call.options | {"dropout": 0.0})


QUIRKS = (
    Quirk(
        "rnn-length-limit", "recurrent layers fail over more than 65,535 steps",
        ("cuda", "zluda"), ("cudnn",), "https://github.com/speechbrain/speechbrain/issues/2970",
        lambda: [rnn_call("gru", "float16", 70000, 1)], unsafe=True,
    ),
    Quirk(
        "rnn-layout", "recurrent layers fail when their state or weights are not contiguous",
        GPUS, ("cudnn", "miopen"), SEEN_ON_H200,
        lambda: [changed(rnn_call("gru", "float16", 4, 2), "hx", strides=(64, 32, 2))],
    ),
)  # fmt: skip
RECURRENT = Overloads(
    tuple(f"aten::{cell}.{form}" for cell in _GATES for form in ("input", "data")),
    ("rnn", "rnn_backward"),
    may_refuse=True,
    interception="loading",
)
FAMILY = Family(
    with_backward(
        "rnn",
        "recurrent layer",
        *_ROUTES,
        *LAST_RESORTS,
        tolerance=2.0,
        descriptors=("cudnnRNN", "miopenRNN"),
    ),
    (RECURRENT,),
    _cases,
    _reproducer,
    QUIRKS,
    replayable=_replayable,
)
