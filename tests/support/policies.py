"""Synthetic policies, installed into this process's real torch, and kernels that count or fail."""

import contextlib

import pytest
import torch

from xcompat.ops import DTYPES, OPS, QUIRKS, private, routes_of
from xcompat.policy.model import ActiveGuard, Decision, Policy
from xcompat.routing.install import Installation

needs_wrapping = pytest.mark.skipif(not private.CAN_WRAP_KERNELS, reason="needs torch 2.9's get_kernel")
EVERY_ROUTE = ("onednn", "native", "flash", "math")


def rerouted(op, avoid, *routes, dtypes=DTYPES, **fields):
    return [Decision("cpu", op, dtype, (avoid,), routes, "synthetic", **fields) for dtype in dtypes]


def cpu_policy(*decisions, guards=False, **fields):
    verified = {
        f"{op} {dtype}": tuple(route.name for route in routes_of(op, "cpu") if not route.last_resort)
        for op in OPS
        for dtype in DTYPES
    }
    active = tuple(
        ActiveGuard(quirk.id, "cpu", EVERY_ROUTE, "") for quirk in QUIRKS if guards and quirk.id in guards
    )
    return Policy(
        "cpu",
        tuple(each for listed in decisions for each in listed),
        guards=active,
        verified={"cpu": verified},
        **fields,
    )


@contextlib.contextmanager
def routed_by(policy, **options):
    installation = Installation(policy, **options)
    try:
        yield installation
    finally:
        installation.undo()


def installed(*decisions, watch=None, fast=False, **fields):
    return routed_by(cpu_policy(*decisions, **fields), watch=watch, fast=fast)


@contextlib.contextmanager
def spied(function, fail=lambda *args: None):
    """Yields the list of first arguments that reach a real CPU kernel. `fail` may return an error to raise."""
    original, seen = private.current_kernel(function, "cpu"), []

    def kernel(*args, **kwargs):
        seen.append(args[0])
        if error := fail(*args):
            raise error
        return original(*args, **kwargs)

    remove = private.override(function, "cpu", kernel)
    try:
        yield seen
    finally:
        remove()


def randn(*shape, dtype=torch.float32, grad=False):
    generator = torch.Generator().manual_seed(sum(shape) + 31 * len(shape))
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad)


def profiled(function, *args):
    """The result, and the names of the ops that it ran."""
    with torch.autograd.profiler.profile() as profile:
        result = function(*args)
    return result, {event.name for event in profile.function_events}
