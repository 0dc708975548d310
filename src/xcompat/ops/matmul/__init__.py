"""Matrix products. With a bias torch uses another library (cuBLASLt, hipBLASLt) than for a plain one."""

from xcompat.calls import Call, TensorSpec
from xcompat.ops.cases import repeated
from xcompat.ops.family import AS_PRODUCTS, DTYPES, LAST_RESORTS, Family, Op, Overloads, Quirk, RouteSpec

_BLAS = RouteSpec("blas", "the BLAS library", builtin=True)


def _cases(op: str, dtype: str, card: str) -> dict[str, Call]:
    def product(function: str, batch: tuple[int, ...]) -> Call:
        operands = {"self": TensorSpec((*batch, 77, 64), dtype), "mat2": TensorSpec((*batch, 64, 48), dtype)}
        return Call(op, function, dtype, operands)

    if op == "matmul":
        return {"one product": product("aten::mm", ()), "a batch": product("aten::bmm", (4,))}
    tensors = {"self": TensorSpec((128,), dtype), "mat1": TensorSpec((77, 128), dtype)}
    tensors["mat2"] = TensorSpec((128, 128), dtype, strides=(1, 128), scale=0.1)
    return {"Linear(128, 128)": Call(op, "aten::addmm", dtype, tensors)}


MATMUL = Overloads(("aten::mm", "aten::bmm", "aten::baddbmm"), ("matmul",), ("product-row-limit",))
LINEAR = MATMUL._replace(functions=("aten::addmm",), ops=("linear",))
FAMILY = Family(
    (
        Op(
            "matmul",
            "matmul",
            "matrix product",
            (_BLAS, *LAST_RESORTS),
            underlies_others=True,
            up_front=DTYPES,
        ),
        Op(
            "linear", "linear", "linear layer with bias", (_BLAS, AS_PRODUCTS, *LAST_RESORTS), up_front=DTYPES
        ),
    ),
    (MATMUL, LINEAR),
    _cases,
    lambda call, route: f"torch.{call.function.removeprefix('aten::')}(x, {', '.join([*call.tensors][1:])})",
    (
        Quirk(
            "product-row-limit",
            "a float32 product of over 524,288 rows is wrong",
            ("rocm",),
            ("blas",),
            "https://github.com/ROCm/legacy-rocm-build/issues/6595",
            lambda: [repeated(_cases("matmul", "float32", "")["one product"], 1 << 13, self=0)],
            last_seen="2.14",
            architectures="gfx1201",
        ),
    ),
)
