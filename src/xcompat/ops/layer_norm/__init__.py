"""Layer norm and RMS norm, which every transformer uses."""

from xcompat.calls import Call, TensorSpec
from xcompat.ops.family import (
    DECOMPOSED,
    GPUS,
    IN_MOST_MODELS,
    LAST_RESORTS,
    NATIVE,
    Family,
    Overloads,
    RouteSpec,
    with_backward,
)

_ROUTES = (NATIVE, DECOMPOSED, *LAST_RESORTS)
# Not on the CPU, whose kernel scales a row before it centres it, and so loses digits on a flat one.
_AS_GROUP_NORM = RouteSpec("group_norm", "group norm's kernel", runtimes=GPUS)


def _cases(op: str, dtype: str, card: str) -> dict[str, Call]:
    def call(*shape: int) -> Call:
        parameters = ("weight", "bias") if op == "layer_norm" else ("weight",)
        tensors = {"input": TensorSpec(shape, dtype, shift=0.5)}
        tensors |= dict.fromkeys(parameters, TensorSpec(shape[-1:], dtype))
        return Call(op, f"aten::{op}", dtype, tensors, {"normalized_shape": [shape[-1]], "eps": 1e-5})

    # A GPU has one kernel for widths that it can read in fours, and one for the rest.
    return {"tokens of 128": call(2, 77, 128), "an odd width": call(6, 45)}


def _reproducer(call: Call, route: str) -> str:
    parameters = ", ".join([*call.tensors][1:])
    return f"F.{call.function.removeprefix('aten::')}(input, {call.options['normalized_shape']}, {parameters}, 1e-5)"


LAYER_NORM = Overloads(
    ("aten::layer_norm",),
    ("layer_norm", "layer_norm_backward"),
    gradient_kernels=("aten::native_layer_norm_backward",),
)
RMS_NORM = Overloads(
    ("aten::rms_norm",),
    ("rms_norm", "rms_norm_backward"),
    gradient_kernels=("aten::_fused_rms_norm_backward",),
)
FAMILY = Family(
    (
        *with_backward(
            "layer_norm", "layer norm", *_ROUTES, company=IN_MOST_MODELS, learnable=(_AS_GROUP_NORM,)
        ),
        *with_backward("rms_norm", "RMS norm", *_ROUTES),
    ),
    (LAYER_NORM, RMS_NORM),
    _cases,
    _reproducer,
)
