"""Compiles the Triton kernels for a card that is not there, through the launch code that a real one takes."""

import contextlib
import importlib.util
from types import SimpleNamespace
from unittest import mock

import pytest

needs_triton = pytest.mark.skipif(
    not importlib.util.find_spec("triton"), reason="needs Triton, which torch's builds for GPUs bring"
)


@contextlib.contextmanager
def compiling_for(architecture, shared_memory):
    """Yields a list that gains the compiled kernel of each launch. Nothing runs."""
    import triton
    from triton.backends.compiler import GPUTarget

    from xcompat.ops import triton_launch

    if architecture.startswith("sm_"):
        target = GPUTarget("cuda", int(architecture[3:]), 32)
    else:
        target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: architecture,  # Triton keeps its kernels by device.
        get_current_stream=lambda _: 0,
        utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": shared_memory}),
    )
    compiled, run = [], triton.JITFunction.run

    def compile_only(function, *arguments, **options):
        compiled.append(run(function, *arguments, **{**options, "warmup": True}))

    triton_launch.tiles_on.cache_clear()
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield compiled
    triton_launch.tiles_on.cache_clear()
