"""The ops that xcompat knows and the routes that each can take, best first. No torch."""

from __future__ import annotations

import functools
from typing import NamedTuple

DTYPES = ("float32", "float16", "bfloat16")
LIBRARY = "library"
"""Stands for the runtime's own library until `routes_of` names it."""

LIBRARY_ROUTES = {"cuda": "cudnn", "zluda": "cudnn", "rocm": "miopen", "cpu": "onednn"}
FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "onednn.enabled"),
    *("sdpa.cudnn", "sdpa.flash", "sdpa.efficient", "sdpa.math"),
)
ROUTE_WORDS = {
    "cudnn": "cuDNN",
    "miopen": "MIOpen",
    "onednn": "oneDNN",
    "native": "torch's own kernel",
    "flash": "flash attention",
    "efficient": "memory-efficient attention",
    "math": "math attention",
    "blas": "the BLAS library",
    "chunked": "plain attention in chunks",
    "forward_conv": "a forward convolution on the fast library",
    "transposed_conv": "a transposed convolution on the fast library",
    "conv2d_slices": "a sum of 2D convolutions",
    "matmul": "matrix products",
    "stepwise": "one time step after another",
    "decomposed": "simpler operations",
    "float32": "the same op in float32",
    "cpu": "the CPU",
}


class Route(NamedTuple):
    name: str
    builtin: bool = False
    """torch may take it by itself."""
    needs: str | None = None
    """The op whose library route this one is built on."""
    last_resort: bool = False
    """Probed only when nothing else works."""


class Op(NamedTuple):
    name: str
    kind: str
    """Ops of one kind run on the same library code, so they tend to break together."""
    words: str
    routes: tuple[Route, ...]
    follows: str | None = None
    """The forward op whose route this backward pass must share."""


_LIBRARY, _NATIVE = Route(LIBRARY, builtin=True), Route("native", builtin=True)
_MATMUL, _DECOMPOSED = Route("matmul"), Route("decomposed")
_CPU = Route("cpu", last_resort=True)
_LAST = (Route("float32", last_resort=True), _CPU)
_BLAS = Route("blas", builtin=True)


def _convolutions(dims: int) -> list[Op]:
    conv, transposed = f"conv{dims}d", f"conv_transpose{dims}d"
    forward_conv = Route("forward_conv", needs=conv)
    rewrites = [Route("transposed_conv", needs=transposed)]
    if dims == 3:
        rewrites.insert(0, Route("conv2d_slices", needs="conv2d"))
    plain = (_NATIVE, _MATMUL, *_LAST)
    ops = [
        Op(conv, "conv", "convolution", (_LIBRARY, *rewrites, *plain)),
        Op(transposed, "conv_transpose", "transposed convolution", (_LIBRARY, forward_conv, *plain)),
    ]
    for forward in list(ops):
        for part, words, routes in (
            ("data", "input gradient", (_LIBRARY, forward_conv, *plain)),
            ("weight", "weight gradient", (_LIBRARY, *plain)),
        ):
            suffix = f"_backward_{part}"
            ops.append(Op(forward.name + suffix, forward.kind + suffix, f"{forward.words}'s {words}", routes))
    return ops


def _with_backward(name: str, words: str, *routes: Route) -> list[Op]:
    backward = f"{name}_backward"
    return [Op(name, name, words, routes), Op(backward, backward, f"{words}'s gradient", routes, name)]


FUSED_ATTENTION = ("cudnn", "flash", "efficient")
_FUSED_ATTENTION = [Route(name, builtin=True) for name in FUSED_ATTENTION]
OPS = {
    op.name: op
    for op in (
        *sorted((op for dims in (1, 2, 3) for op in _convolutions(dims)), key=lambda op: op.kind),
        *_with_backward(
            "sdpa", "attention", *_FUSED_ATTENTION, Route("chunked"), Route("math", builtin=True), *_LAST
        ),
        Op("matmul", "matmul", "matrix product", (_BLAS, *_LAST)),
        Op("linear", "linear", "linear layer with bias", (_BLAS, _MATMUL, *_LAST)),
        *_with_backward("batch_norm", "batch norm", _LIBRARY, _NATIVE, _DECOMPOSED),
        *_with_backward("group_norm", "group norm", _NATIVE, _DECOMPOSED, *_LAST),
        *_with_backward("interpolate", "resizing", _NATIVE, *_LAST),
        *_with_backward("grid_sample", "grid sampling", _LIBRARY, _NATIVE, *_LAST),
        *_with_backward("rnn", "recurrent layer", _LIBRARY, _NATIVE, Route("stepwise"), *_LAST),
        Op("fft", "fft", "Fourier transform", (_NATIVE, *_LAST)),
        *_with_backward("stft", "short-time Fourier transform", _NATIVE, *_LAST),
        Op("topk", "topk", "top-k selection", (_NATIVE, _DECOMPOSED, *_LAST)),
        Op("nms", "nms", "non-maximum suppression", (_NATIVE, *_LAST)),
    )
}

_ABSENT = {
    "cpu": {"cudnn", "efficient", "cpu", "batch_norm onednn", "grid_sample onednn"},
    "rocm": {"cudnn", "grid_sample miopen"},
}


@functools.cache
def routes_of(op: str, runtime: str) -> tuple[Route, ...]:
    absent = _ABSENT.get(runtime, set())
    named = (
        route._replace(name=LIBRARY_ROUTES[runtime]) if route.name == LIBRARY else route
        for route in OPS[op].routes
    )
    forward = OPS[op].follows or op
    return tuple(route for route in named if not {route.name, f"{forward} {route.name}"} & absent)


def route_words(op: str, route: str) -> str:
    return "cuDNN attention" if op.startswith("sdpa") and route == "cudnn" else ROUTE_WORDS.get(route, route)
