"""Resizing (interpolate) and grid_sample."""

from xcompat.calls import Call, TensorSpec
from xcompat.ops import family
from xcompat.ops.cases import channels_last, repeated
from xcompat.ops.family import (
    GPUS,
    LAST_RESORTS,
    NATIVE,
    SEEN_ON_H100,
    Family,
    Overloads,
    Quirk,
    with_backward,
)

_GRID_ROUTES = (family.ON_LIBRARY._replace(runtimes=("cuda", "zluda")), NATIVE, *LAST_RESORTS)
_REPRODUCERS = {
    "aten::upsample_nearest2d.vec": 'F.interpolate(input, scale_factor={scale_factors}, mode="nearest")',
    "aten::upsample_bilinear2d.vec": 'F.interpolate(input, scale_factor={scale_factors}, mode="bilinear")',
    "aten::grid_sampler": "F.grid_sample(input, grid, align_corners={align_corners})",
}


def interpolate_call(mode: str, input: TensorSpec) -> Call:
    dims = len(input.shape) - 2
    options = {"scale_factors": [2.0] * dims} | ({} if mode == "nearest" else {"align_corners": False})
    return Call("interpolate", f"aten::upsample_{mode}{dims}d.vec", input.dtype, {"input": input}, options)


def grid_sample_call(dtype: str, shape: tuple[int, ...], sizes: tuple[int, ...], align_corners: bool) -> Call:
    extent = shape[-1] - align_corners
    grid = TensorSpec((shape[0], *sizes, len(sizes)), dtype, fill="between_pixels", scale=extent)
    options = {"interpolation_mode": 0, "padding_mode": 0, "align_corners": align_corners}
    tensors = {"input": TensorSpec(shape, dtype), "grid": grid}
    return Call("grid_sample", "aten::grid_sampler", dtype, tensors, options)


def _cases(op: str, dtype: str, card: str) -> dict[str, Call]:
    if op == "grid_sample":
        return {
            "aligned corners": grid_sample_call(dtype, (2, 4, 5, 5), (6, 6), True),
            "default": grid_sample_call(dtype, (2, 4, 4, 4), (6, 6), False),
        }
    image = TensorSpec((2, 8, 9, 9), dtype)
    return {
        "nearest": interpolate_call("nearest", image),
        "bilinear, channels_last": interpolate_call("bilinear", channels_last(image)),
    }


_LARGE_IMAGE = channels_last(TensorSpec((1, 32, 256, 256), "float16"))
QUIRKS = (
    Quirk(
        "grid-sample-limit", "grid_sample fails with more than 65,535 samples or 2^31 elements",
        ("cuda", "zluda"), ("cudnn",), SEEN_ON_H100,
        lambda: [repeated(grid_sample_call("float16", (8, 2, 3, 3), (2, 2), True), 1 << 13, input=0, grid=0)],
    ),
    Quirk(
        "interpolate-index-limit", "resizing fails beyond 2^31 elements",
        GPUS, ("native",), "https://github.com/Kwai-Kolors/Kolors/issues/24",
        lambda: [repeated(interpolate_call("nearest", _LARGE_IMAGE), 257, input=0)], unsafe=True,
    ),
)  # fmt: skip
_GRID_OPS = with_backward(
    "grid_sample", "grid sampling", *_GRID_ROUTES, tolerance=2.0, descriptors=("cudnnSpatialTransformer",)
)
GRID_SAMPLE = Overloads(("aten::grid_sampler",), ("grid_sample", "grid_sample_backward"), may_refuse=True)
INTERPOLATE = Overloads(
    (
        *(f"aten::upsample_nearest{dims}d.vec" for dims in (1, 2, 3)),
        *(f"aten::_upsample_nearest_exact{dims}d.vec" for dims in (1, 2, 3)),
        *(f"aten::upsample_{kind}.vec" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
        *(f"aten::_upsample_{kind}_aa.vec" for kind in ("bilinear2d", "bicubic2d")),
    ),
    ("interpolate", "interpolate_backward"),
    ("interpolate-index-limit",),
)
FAMILY = Family(
    (
        *with_backward("interpolate", "resizing", NATIVE, *LAST_RESORTS, company=family.IN_MOST_MODELS),
        *_GRID_OPS,
    ),
    (GRID_SAMPLE, INTERPOLATE),
    _cases,
    lambda call, route: _REPRODUCERS[call.function].format(**call.options),
    QUIRKS,
)
