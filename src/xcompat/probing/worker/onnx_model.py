"""A model of one convolution in ONNX's protobuf encoding. The numbers are the fields of onnx.proto."""

from typing import Any

_IR_VERSION, _OPSET = 7, 13
_ELEMENT_TYPES = {"float32": 1, "float16": 10}
_INT, _INTS = 2, 7


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [_varint(number << 3), _varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [_varint(number << 3 | 2), _varint(len(data)), data]
    return b"".join(parts)


def _attribute(name: str, value: int | list[int]) -> bytes:
    if isinstance(value, int):
        return _message((1, name), (3, value), (20, _INT))
    return _message((1, name), *((8, each) for each in value), (20, _INTS))


def _initializer(name: str, array: Any) -> bytes:
    sizes = ((1, size) for size in array.shape)
    return _message(*sizes, (2, _ELEMENT_TYPES[array.dtype.name]), (8, name), (9, array.tobytes()))


def _value_info(name: str, dtype: str, shape: tuple[int, ...]) -> bytes:
    sizes = _message(*((1, _message((1, size))) for size in shape))
    return _message((1, name), (2, _message((1, _message((1, _ELEMENT_TYPES[dtype]), (2, sizes))))))


def convolution_model(options: dict[str, Any], arrays: dict[str, Any], output: tuple[int, ...]) -> bytes:
    """`options` are torch's. Of the numpy `arrays`, 'weight' and 'bias' are stored and 'input' is fed."""
    attributes = {
        "kernel_shape": list(arrays["weight"].shape[2:]),
        "strides": options["stride"],
        "pads": options["padding"] * 2,
        "dilations": options["dilation"],
        "group": options["groups"],
    }
    if options["transposed"]:
        attributes["output_padding"] = options["output_padding"]
    node = _message(
        *((1, name) for name in ("input", "weight", "bias")),
        (2, "output"),
        (3, "convolution"),
        (4, "ConvTranspose" if options["transposed"] else "Conv"),
        *((5, _attribute(name, value)) for name, value in attributes.items()),
    )
    dtype = arrays["input"].dtype.name
    graph = _message(
        (1, node),
        (2, "probe"),
        *((5, _initializer(name, arrays[name])) for name in ("weight", "bias")),
        (11, _value_info("input", dtype, arrays["input"].shape)),
        (12, _value_info("output", dtype, output)),
    )
    return _message((1, _IR_VERSION), (7, graph), (8, _message((2, _OPSET))))
