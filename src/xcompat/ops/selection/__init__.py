"""Top-k selection and non-maximum suppression."""

from xcompat.calls import Call, TensorSpec
from xcompat.ops.family import DECOMPOSED, LAST_RESORTS, NATIVE, Family, Op, Overloads

_REPRODUCERS = {"topk": "torch.topk(x, {k})", "nms": "torchvision.ops.nms(dets, scores, {iou_threshold})"}
_SUPPRESSION_ROUTES = (NATIVE._replace(slow_to_start=True), *LAST_RESORTS)


def _cases(op: str, dtype: str, card: str) -> dict[str, Call]:
    if op == "topk":
        scores = {"self": TensorSpec((4, 200), dtype, fill="distinct")}
        return {"top 5 of 200": Call(op, "aten::topk", dtype, scores, {"k": 5})}
    tensors = {"dets": TensorSpec((40, 4), dtype, fill="boxes")}
    tensors["scores"] = TensorSpec((40,), dtype, fill="distinct")
    call = Call(op, "torchvision::nms", dtype, tensors, {"iou_threshold": 0.4037})
    return {} if dtype == "bfloat16" else {"40 boxes": call}


TOP_K = Overloads(("aten::topk",), ("topk",))
SUPPRESSION = Overloads(("torchvision::nms",), ("nms",))
FAMILY = Family(
    (
        Op("topk", "topk", "top-k selection", (NATIVE, DECOMPOSED, *LAST_RESORTS), tolerance=0),
        Op("nms", "nms", "non-maximum suppression", _SUPPRESSION_ROUTES, tolerance=0, package="torchvision"),
    ),
    (TOP_K, SUPPRESSION),
    _cases,
    lambda call, route: _REPRODUCERS[call.op].format(**call.options),
)
