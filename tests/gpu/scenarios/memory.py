"""Calls under a small cap on torch's allocator. The real card is never filled."""

import contextlib
import functools

import torch
from harness import assert_close, device, main
from torch.nn import functional as F

MIB = 1 << 20
CAP = 1024 * MIB


def _weight_gradient(image, weight, upstream):
    weight = weight.detach().requires_grad_()
    return torch.autograd.grad(F.conv2d(image, weight, padding=1), weight, upstream)[0]


CALLS = {
    "conv2d": (functools.partial(F.conv2d, padding=1), [(4, 32, 256, 256), (32, 32, 3, 3)]),
    "conv3d": (functools.partial(F.conv3d, padding=1), [(1, 32, 6, 96, 96), (32, 32, 3, 3, 3)]),
    "conv_transpose2d": (
        functools.partial(F.conv_transpose2d, stride=2),
        [(2, 32, 128, 128), (32, 32, 4, 4)],
    ),
    "conv2d_backward": (_weight_gradient, [(4, 32, 192, 192), (32, 32, 3, 3), (4, 32, 192, 192)]),
    "sdpa": (F.scaled_dot_product_attention, [(8, 8, 512, 64)] * 3),
}


def _prepared():
    for name, (call, shapes) in CALLS.items():
        operands = [torch.randn(shape).half() for shape in shapes]
        on_device = [operand.to(device()) for operand in operands]
        yield name, functools.partial(call, *on_device), call(*(operand.double() for operand in operands))


def _completes(name, call, expected):
    """True for a right result and False for OutOfMemoryError. Anything else fails the check."""
    try:
        actual = call().cpu()
    except torch.cuda.OutOfMemoryError as error:
        print(f"{name}: {str(error)[:80]}")
        return False
    assert_close(name, actual, expected)
    return True


def _cap(size):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)


def _squeeze(leave_room):
    completed = []
    for name, call, expected in _prepared():
        for room in (0, 4, 12, 24, 48, 256):
            with leave_room(room * MIB):
                completed.append(_completes(f"{name} with {room} MiB", call, expected))
        assert completed[-1], f"{name} did not recover once there was room"
    assert not all(completed), "no call ran short of memory"


def capped():
    @contextlib.contextmanager
    def leave_room(room):
        torch.cuda.empty_cache()
        _cap(torch.cuda.memory_reserved() + room)
        yield
        _cap(CAP)

    _squeeze(leave_room)


def filled():
    @contextlib.contextmanager
    def leave_room(room):
        _cap(CAP)
        # In several blocks: torch cannot release a block that is partly in use, to make a small tensor.
        sizes, ballast = [min(room, 64 * MIB)] * max(room // (64 * MIB), 1), []
        spare = [torch.empty(size, dtype=torch.uint8, device=device()) for size in sizes]
        for size in (32 * MIB, 2 * MIB, MIB // 16):
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(size, dtype=torch.uint8, device=device()))
        del spare
        yield
        ballast.clear()

    _squeeze(leave_room)


def uncapped():
    for name, call, expected in _prepared():
        _completes(name, call, expected)


if __name__ == "__main__":
    main(capped, filled, uncapped)
