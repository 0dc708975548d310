"""TorchScript and direct calls of cuDNN get past the router where nothing is banned, so they wait for all verdicts.

Intercepting the kernels that they reach would slow every convolution of an app that never uses some of the ops.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from xcompat.ops import private
from xcompat.ops.operation import Router


def _watched(owner: Any, name: str, router: Router) -> Iterator[Callable[[], object]]:
    original, is_compiling = getattr(owner, name), torch.compiler.is_dynamo_compiling

    @functools.wraps(original)
    def door(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            router.test_open_subjects()
        return original(*args, **kwargs)

    stored = vars(owner)[name]

    def restore() -> None:
        if vars(owner)[name] is door:
            setattr(owner, name, stored)

    setattr(owner, name, door)
    yield restore
    if owner is torch:
        yield private.alias_in_torchscript(door, name)


def watch(router: Router) -> Iterator[Callable[[], object]]:
    """Yields what undoes each step."""
    for owner, name in private.ways_past_convolution():
        yield from _watched(owner, name, router)
