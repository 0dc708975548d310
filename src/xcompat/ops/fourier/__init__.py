"""Fourier transforms, also short-time ones."""

from xcompat.calls import Call, TensorSpec
from xcompat.ops.family import LAST_RESORTS, NATIVE, Family, Op, Overloads, with_backward

_ROUTES = (NATIVE._replace(slow_to_start=True), *LAST_RESORTS)
_REPRODUCERS = {
    "aten::_fft_r2c": "torch.fft.rfftn(x, dim={dim})",
    "aten::_fft_c2c": 'torch.fft.ifftn(x, dim={dim}, norm="forward")',
    "aten::stft": "torch.stft(x, {n_fft}, {hop_length}, window=window, center=False, return_complex=True)",
}


def _cases(op: str, dtype: str, card: str) -> dict[str, Call]:
    if dtype != "float32":  # The apps transform in float32; half precision would compile kernels at run time.
        return {}
    if op == "stft":
        tensors = {"self": TensorSpec((2, 512), dtype), "window": TensorSpec((64,), dtype, fill="positive")}
        options = {"n_fft": 64, "hop_length": 16, "return_complex": True}
        return {"windowed": Call(op, "aten::stft", dtype, tensors, options)}
    both = {"dim": [1, 2], "normalization": 0}
    real, spectrum = ({"self": TensorSpec((2, 16, 16), kind)} for kind in (dtype, "complex64"))
    return {
        "real": Call(op, "aten::_fft_r2c", dtype, real, both | {"onesided": True}),
        "inverse": Call(op, "aten::_fft_c2c", dtype, spectrum, both | {"forward": False}),
    }


_STFT = with_backward("stft", "short-time Fourier transform", *_ROUTES)
FOURIER = Overloads(("aten::_fft_r2c", "aten::_fft_c2r", "aten::_fft_c2c"), ("fft",))
SHORT_TIME = Overloads(("aten::stft", "aten::stft.center", "aten::istft"), ("stft", "stft_backward"))
FAMILY = Family(
    (Op("fft", "fft", "Fourier transform", _ROUTES), *_STFT),
    (FOURIER, SHORT_TIME),
    _cases,
    lambda call, route: _REPRODUCERS[call.function].format(**call.options),
)
