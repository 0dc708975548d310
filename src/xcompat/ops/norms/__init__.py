"""Batch norm, which instance norm also uses, and group norm."""

from xcompat.calls import Call, TensorSpec
from xcompat.ops import family
from xcompat.ops.cases import cancelling_slack, repeated, resized
from xcompat.ops.family import DECOMPOSED, GPUS, LAST_RESORTS, NATIVE, Family, Overloads, Quirk, with_backward

_ON_LIBRARY = family.ON_LIBRARY._replace(runtimes=GPUS, slow_to_start=True)
_REPRODUCERS = {
    "aten::batch_norm": "F.batch_norm(input, running_mean, running_var, weight, bias, training={training})",
    "aten::group_norm": "F.group_norm(input, {num_groups}, weight, bias)",
}


def batch_norm_call(dtype: str, shape: tuple[int, ...], training: bool, parameters: str = "float32") -> Call:
    """Only with float32 parameters does half precision reach the library."""
    learned, statistic = (
        TensorSpec(shape[1:2], parameters),
        TensorSpec(shape[1:2], parameters, fill="positive"),
    )
    tensors = {"input": TensorSpec(shape, dtype), "weight": learned, "bias": learned}
    tensors |= {"running_mean": statistic, "running_var": statistic}
    options = {"training": training, "momentum": 0.1, "eps": 1e-5, "cudnn_enabled": True}
    return Call("batch_norm", "aten::batch_norm", dtype, tensors, options)


def _cases(op: str, dtype: str, card: str) -> dict[str, Call]:
    if op == "batch_norm":
        return {
            "inference": batch_norm_call(dtype, (2, 16, 12, 12), False),
            "training": batch_norm_call(dtype, (4, 16, 9, 9), True),
        }
    tensors = {"input": TensorSpec((2, 64, 8, 8), dtype, shift=0.5)}
    tensors |= {name: TensorSpec((64,), dtype) for name in ("weight", "bias")}
    return {"32 groups": Call(op, "aten::group_norm", dtype, tensors, {"num_groups": 32})}


QUIRKS = (
    Quirk(
        "batch-norm-limit", "batch norm fails beyond 2^31 elements",
        GPUS, ("cudnn", "miopen"), family.SEEN_ON_H100,
        lambda: [repeated(batch_norm_call("float16", (1, 32, 1024, 1024), True), 65, input=0)], unsafe=True,
    ),
)  # fmt: skip
BATCH_NORM = Overloads(("aten::batch_norm",), ("batch_norm", "batch_norm_backward"), may_refuse=True)
GROUP_NORM = Overloads(
    ("aten::group_norm",),
    ("group_norm", "group_norm_backward"),
    gradient_kernels=("aten::native_group_norm_backward",),
)
FAMILY = Family(
    (
        *with_backward("batch_norm", "batch norm", _ON_LIBRARY, NATIVE, DECOMPOSED, tunable=True),
        *with_backward(
            "group_norm", "group norm", NATIVE, DECOMPOSED, *LAST_RESORTS, company=family.IN_MOST_MODELS
        ),
    ),
    (BATCH_NORM, GROUP_NORM),
    _cases,
    lambda call, route: _REPRODUCERS[call.function].format(**call.options),
    QUIRKS,
    slack=cancelling_slack,
    large_reference_on_device=True,
    grown=lambda call, steps: resized(
        call, {"input": {-1 if len(call.tensors["input"].shape) > 2 else 0: steps}}
    ),
)
