"""Fourier transforms by numpy, and by their definition."""

import math
from typing import Any

import numpy
import torch
from torch import Tensor


def _transform(args: Any, inverse: bool, onesided: bool) -> Tensor:
    signal, axes, normalization = numpy.array(args[0].tolist()), args[1], args[2]
    points = math.prod(signal.shape[axis] for axis in axes)
    if inverse:
        spectrum = numpy.fft.ifftn(signal, axes=axes) * points
    else:
        spectrum = (numpy.fft.rfftn if onesided else numpy.fft.fftn)(signal, axes=axes)
    return torch.tensor((spectrum / points ** (normalization / 2)).tolist(), dtype=torch.complex128)


def _short_time_transform(args: Any) -> Tensor:
    signal, points, hop, length, window, normalized, onesided, as_complex = args[:8]
    if window is None or length or normalized or onesided is False or not as_complex or signal.is_complex():
        raise NotImplementedError
    frames = signal.unfold(-1, points, hop or points // 4) * window
    steps = torch.arange(points, dtype=signal.dtype, device=signal.device)
    angles = torch.outer(steps, steps[: points // 2 + 1]) * (-2 * math.pi / points)
    return torch.complex(frames @ angles.cos(), frames @ angles.sin()).transpose(-1, -2)


REFERENCES = {
    "aten::_fft_r2c": lambda args: _transform(args, False, args[3]),
    "aten::_fft_c2c": lambda args: _transform(args, not args[3], False),
    "aten::stft": _short_time_transform,
}
