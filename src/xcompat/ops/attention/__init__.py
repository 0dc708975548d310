"""scaled_dot_product_attention."""

from dataclasses import replace

from xcompat.calls import Call
from xcompat.ops.attention import cases
from xcompat.ops.attention.quirks import QUIRKS
from xcompat.ops.family import (
    GPUS,
    LAST_RESORTS,
    ON_TRITON,
    RUNTIMES,
    USUAL_DTYPES,
    Family,
    Overloads,
    RouteSpec,
    with_backward,
)

_CUDNN, _FLASH, _EFFICIENT, _MATH = (
    RouteSpec(name, f"{words} attention", builtin=True, runtimes=runtimes, flag=f"sdpa.{name}")
    for name, words, runtimes in (
        ("cudnn", "cuDNN", ("cuda", "zluda")),
        ("flash", "flash", RUNTIMES),
        ("efficient", "memory-efficient", GPUS),
        ("math", "math", RUNTIMES),
    )
)
_ROUTES = (
    *(_CUDNN._replace(slow_to_start=True), _FLASH, _EFFICIENT),
    ON_TRITON._replace(compiles=cases.tile_cases),
    RouteSpec("chunked", "plain attention in chunks"),
    _MATH._replace(drawback="this card has no fast attention, and math attention needs much memory"),
    *LAST_RESORTS,
)


def _reproducer(call: Call, route: str) -> str:
    options = [f"{name}={value}" for name, value in call.options.items()]
    return f"F.scaled_dot_product_attention({', '.join([*call.tensors, *options])})"


def _selector(route: str, torch_version: str) -> str:
    if torch_version.startswith(("2.0.", "2.1.", "2.2.")):
        names = {"flash": "flash", "efficient": "mem_efficient", "math": "math"}
        flags = ", ".join(f"enable_{flag}={name == route}" for name, flag in names.items())
        return f"torch.backends.cuda.sdp_kernel({flags})"
    return f"sdpa_kernel(SDPBackend.{route.upper()}{'_ATTENTION' * (route != 'math')})"


ATTENTION = Overloads(
    ("aten::scaled_dot_product_attention",),
    ("sdpa", "sdpa_backward"),
    may_refuse=True,
    interception="fast_path",
)
BACKWARD_BACKENDS = {
    "aten::_scaled_dot_product_cudnn_attention_backward": "cudnn",
    "aten::_scaled_dot_product_flash_attention_backward": "flash",
    "aten::_scaled_dot_product_efficient_attention_backward": "efficient",
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": "flash",
}
GRADIENTS = Overloads(tuple(BACKWARD_BACKENDS), ("sdpa_backward",), may_refuse=True, needs_original=True)
FAMILY = Family(
    with_backward(
        "sdpa",
        "attention",
        *_ROUTES,
        descriptors=(3, 5, 15, 16, 17),
        planning_seconds=2.0,
        tunable=True,
        up_front=USUAL_DTYPES,
    ),
    (ATTENTION, GRADIENTS),
    cases.cases,
    _reproducer,
    QUIRKS,
    rank=2,
    slack=cases.slack,
    traits=cases.traits,
    large_reference_on_device=True,
    replayable=lambda call: replace(call, options=call.options | {"dropout_p": 0.0}),
    selector=_selector,
    size_class=cases.size_class,
    work=cases.work,
    grown=cases.grown,
    usual=cases.usual,
)
