"""The ops that convolutions, attention and the apps lean on."""

from __future__ import annotations

from collections.abc import Callable

from xcompat.calls import Call, TensorSpec
from xcompat.ops.cases import channels_last

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _matmul(dtype: str) -> dict[str, Call]:
    def product(function: str, batch: tuple[int, ...]) -> Call:
        operands = {"self": TensorSpec((*batch, 77, 64), dtype), "mat2": TensorSpec((*batch, 64, 48), dtype)}
        return Call("matmul", function, dtype, operands)

    return {"one product": product("aten::mm", ()), "a batch": product("aten::bmm", (4,))}


def _linear(dtype: str) -> dict[str, Call]:
    tensors = {
        "self": TensorSpec((128,), dtype),
        "mat1": TensorSpec((77, 128), dtype),
        "mat2": TensorSpec((128, 128), dtype, strides=(1, 128), scale=0.1),
    }
    return {"Linear(128, 128)": Call("linear", "aten::addmm", dtype, tensors)}


def batch_norm_call(dtype: str, shape: tuple[int, ...], training: bool, parameters: str = "float32") -> Call:
    """Only with float32 parameters does half precision reach the library."""
    tensors = {name: TensorSpec(shape[1:2], parameters) for name in ("weight", "bias", "running_mean")}
    tensors["running_var"] = TensorSpec(shape[1:2], parameters, fill="positive")
    options = {"training": training, "momentum": 0.1, "eps": 1e-5, "cudnn_enabled": True}
    return Call(
        "batch_norm", "aten::batch_norm", dtype, {"input": TensorSpec(shape, dtype), **tensors}, options
    )


def _batch_norm(dtype: str) -> dict[str, Call]:
    return {
        "inference": batch_norm_call(dtype, (2, 16, 12, 12), False),
        "training": batch_norm_call(dtype, (4, 16, 9, 9), True),
    }


def _group_norm(dtype: str) -> dict[str, Call]:
    tensors = {"input": TensorSpec((2, 64, 8, 8), dtype, shift=0.5)}
    tensors |= {name: TensorSpec((64,), dtype) for name in ("weight", "bias")}
    return {"32 groups": Call("group_norm", "aten::group_norm", dtype, tensors, {"num_groups": 32})}


def interpolate_call(mode: str, input: TensorSpec) -> Call:
    dims = len(input.shape) - 2
    options = {"scale_factors": [2.0] * dims} | ({} if mode == "nearest" else {"align_corners": False})
    return Call("interpolate", f"aten::upsample_{mode}{dims}d.vec", input.dtype, {"input": input}, options)


def _interpolate(dtype: str) -> dict[str, Call]:
    image = TensorSpec((2, 8, 9, 9), dtype)
    return {
        "nearest": interpolate_call("nearest", image),
        "bilinear, channels_last": interpolate_call("bilinear", channels_last(image)),
    }


def grid_sample_call(dtype: str, shape: tuple[int, ...], sizes: tuple[int, ...], align_corners: bool) -> Call:
    grid = TensorSpec(
        (shape[0], *sizes, len(sizes)), dtype, fill="between_pixels", scale=shape[-1] - align_corners
    )
    options = {"interpolation_mode": 0, "padding_mode": 0, "align_corners": align_corners}
    tensors = {"input": TensorSpec(shape, dtype), "grid": grid}
    return Call("grid_sample", "aten::grid_sampler", dtype, tensors, options)


def _grid_sample(dtype: str) -> dict[str, Call]:
    return {
        "aligned corners": grid_sample_call(dtype, (2, 4, 5, 5), (6, 6), True),
        "default": grid_sample_call(dtype, (2, 4, 4, 4), (6, 6), False),
    }


def rnn_call(
    cell: str,
    dtype: str,
    steps: int,
    batch: int,
    width: int = 16,
    layers: int = 1,
    bidirectional: bool = False,
) -> Call:
    ways, rows = 1 + bidirectional, _GATES[cell] * width
    state = TensorSpec((layers * ways, batch, width), dtype, scale=0.5)
    tensors = {"input": TensorSpec((steps, batch, width), dtype)}
    tensors |= {"hx.0": state, "hx.1": state} if cell == "lstm" else {"hx": state}
    shapes = [
        shape
        for index in range(layers * ways)
        for shape in ((rows, width * (ways if index >= ways else 1)), (rows, width), (rows,), (rows,))
    ]
    tensors |= {
        f"params.{n}": TensorSpec(shape, dtype, scale=0.5 / width**0.5) for n, shape in enumerate(shapes)
    }
    options = {"has_biases": True, "num_layers": layers, "dropout": 0.0, "train": True}
    options |= {"bidirectional": bidirectional, "batch_first": False}
    return Call("rnn", f"aten::{cell}.input", dtype, tensors, options)


def _rnn(dtype: str) -> dict[str, Call]:
    return {"LSTM": rnn_call("lstm", dtype, 4, 2, bidirectional=True), "GRU": rnn_call("gru", dtype, 4, 2)}


def _fft(dtype: str) -> dict[str, Call]:
    if dtype != "float32":  # The apps transform in float32; half precision would compile kernels at run time.
        return {}
    both = {"dim": [1, 2], "normalization": 0}
    spectrum = {"self": TensorSpec((2, 16, 16), "complex64")}
    real = {"self": TensorSpec((2, 16, 16), dtype)}
    return {
        "real": Call("fft", "aten::_fft_r2c", dtype, real, both | {"onesided": True}),
        "inverse": Call("fft", "aten::_fft_c2c", dtype, spectrum, both | {"forward": False}),
    }


def _stft(dtype: str) -> dict[str, Call]:
    tensors = {"self": TensorSpec((2, 512), dtype), "window": TensorSpec((64,), dtype, fill="positive")}
    options = {"n_fft": 64, "hop_length": 16, "return_complex": True}
    return {"windowed": Call("stft", "aten::stft", dtype, tensors, options)} if dtype == "float32" else {}


def _topk(dtype: str) -> dict[str, Call]:
    scores = {"self": TensorSpec((4, 200), dtype, fill="distinct")}
    return {"top 5 of 200": Call("topk", "aten::topk", dtype, scores, {"k": 5})}


def _nms(dtype: str) -> dict[str, Call]:
    tensors = {
        "dets": TensorSpec((40, 4), dtype, fill="boxes"),
        "scores": TensorSpec((40,), dtype, fill="distinct"),
    }
    call = Call("nms", "torchvision::nms", dtype, tensors, {"iou_threshold": 0.4037})
    return {} if dtype == "bfloat16" else {"40 boxes": call}


CASES: dict[str, Callable[[str], dict[str, Call]]] = {
    "matmul": _matmul,
    "linear": _linear,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "interpolate": _interpolate,
    "grid_sample": _grid_sample,
    "rnn": _rnn,
    "fft": _fft,
    "stft": _stft,
    "topk": _topk,
    "nms": _nms,
}
