"""A described call as the public torch code that a person would write for it."""

from __future__ import annotations

from typing import Any

from xcompat.calls import Call, TensorSpec
from xcompat.ops.cases import channels_last

_NAMES = {"self": "x", "hx": "h0", "hx.0": "h0", "hx.1": "c0", "dets": "boxes"}
_GEOMETRY = ("stride", "padding", "dilation", "output_padding", "groups")
_EXPRESSIONS = {
    "aten::mm": "torch.mm(x, mat2)",
    "aten::bmm": "torch.bmm(x, mat2)",
    "aten::addmm": "torch.addmm(x, mat1, mat2)",
    "aten::batch_norm": "F.batch_norm(input, running_mean, running_var, weight, bias, training={training})",
    "aten::group_norm": "F.group_norm(input, {num_groups}, weight, bias)",
    "aten::upsample_nearest2d.vec": 'F.interpolate(input, scale_factor={scale_factors}, mode="nearest")',
    "aten::upsample_bilinear2d.vec": 'F.interpolate(input, scale_factor={scale_factors}, mode="bilinear")',
    "aten::grid_sampler": "F.grid_sample(input, grid, align_corners={align_corners})",
    "aten::lstm.input": "rnn(input, (h0, c0))[0]",
    "aten::gru.input": "rnn(input, h0)[0]",
    "aten::_fft_r2c": "torch.fft.rfftn(x, dim={dim})",
    "aten::_fft_c2c": 'torch.fft.ifftn(x, dim={dim}, norm="forward")',
    "aten::stft": "torch.stft(x, {n_fft}, {hop_length}, window=window, center=False, return_complex=True)",
    "aten::topk": "torch.topk(x, {k})",
    "torchvision::nms": "torchvision.ops.nms(boxes, scores, {iou_threshold})",
    "aten::convolution_backward": (
        "torch.ops.aten.convolution_backward(\n"
        "        grad_output, input, weight, bias_sizes={bias_sizes}, stride={stride}, padding={padding},\n"
        "        dilation={dilation}, transposed={transposed}, output_padding={output_padding}, groups={groups},\n"
        "        output_mask={output_mask},\n"
        "    )"
    ),
}
_FILLS = {
    "normal": "torch.randn({sizes})",
    "positive": "(torch.rand({sizes}) + 0.5)",
    "causal": "torch.full([{sizes}], -torch.inf).triu(1)",
    "distinct": "torch.rand({sizes}).argsort()",
    "boxes": "(torch.randint(8, [{sizes}]) + torch.tensor([0, 0, 8, 8]))",
    "between_pixels": "((torch.randint({scale:g} + 1, [{sizes}]) + 0.25) * 2 / {scale:g} - 1)",
}


def _operands(call: Call) -> dict[str, str]:
    """The script's name for each tensor. A recurrent layer brings its own weights."""
    return {name: _NAMES.get(name, name) for name in call.tensors if not name.startswith("params.")}


def _tensor(spec: TensorSpec, longer: TensorSpec) -> str:
    steps = [grown - size for size, grown in zip(spec.shape, longer.shape, strict=True)]
    sizes = [
        f"{size} + {step} * n" if step else str(size) for size, step in zip(spec.shape, steps, strict=True)
    ]
    layout, strides = "", spec.strides
    if strides and len(sizes) > 3 and strides == channels_last(spec).strides:
        layout = f".contiguous(memory_format=torch.channels_last{'_3d' * (len(sizes) == 5)})"
    elif strides:
        order = sorted(range(len(sizes)), key=lambda axis: (-strides[axis], spec.shape[axis] == 1))
        sizes = [sizes[axis] for axis in order]
        back = [order.index(axis) for axis in range(len(order))]
        layout = f".permute({', '.join(map(str, back))})" if order != sorted(order) else ""
    values = _FILLS[spec.fill].format(sizes=", ".join(sizes), scale=spec.scale)
    if spec.dtype.startswith("complex"):
        return f"{values[:-1]}, dtype=torch.{spec.dtype})"
    if spec.fill == "normal":
        values += f".mul({spec.scale:.3g})" * (spec.scale != 1) + f".add({spec.shift:g})" * bool(spec.shift)
    return f"{values}.to(torch.{spec.dtype}){layout}"


def input_lines(call: Call, longer: Call | None = None) -> list[str]:
    """The items of a dict of CPU tensors. With `longer`, the call one step on, they grow with `n`."""
    return [
        f'"{variable}": {_tensor(call.tensors[name], (longer or call).tensors[name])},'
        for name, variable in _operands(call).items()
    ]


def _convolution(call: Call, route: str) -> str:
    def number(value: Any) -> Any:
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    options = call.options
    usual = {name: 0 if "padding" in name else 1 for name in _GEOMETRY}
    given = [
        f", {name}={number(options[name])}" for name in _GEOMETRY if number(options[name]) != usual[name]
    ]
    public = f"F.{call.op}(input, weight, bias{''.join(given)})"
    if route != "onednn" or options["transposed"] or call.tensors["input"].shape[0] > 1:
        return public
    # No flag makes torch give oneDNN one small sample.
    forced = "torch.mkldnn_convolution(input, weight, bias, {padding}, {stride}, {dilation}, {groups})"
    lines = ["(", public, "if input.dtype == torch.float64", f"else {forced.format(**options)}"]
    return "\n        ".join(lines) + "\n    )"


def _expression(call: Call, route: str) -> str:
    if call.function == "aten::_convolution":
        return _convolution(call, route)
    if call.op.startswith("sdpa"):
        options = [f"{name}={value}" for name, value in call.options.items()]
        return f"F.scaled_dot_product_attention({', '.join([*call.tensors, *options])})"
    return _EXPRESSIONS[call.function].format(**call.options)


def function_lines(call: Call, route: str) -> list[str]:
    """`run`, which takes the inputs by name and returns a sequence of results."""
    names = _operands(call)
    learned = [variable for name, variable in names.items() if call.tensors[name].needs_grad]
    lines = [f"sources = [x.requires_grad_() for x in ({', '.join(learned)},)]"] if learned else []
    if call.op.startswith("rnn"):
        layer = "LSTM" if "lstm" in call.function else "GRU"
        sizes = f"{call.tensors['input'].shape[-1]}, {call.tensors['params.1'].shape[-1]}"
        options = ", ".join(f"{name}={call.options[name]}" for name in ("num_layers", "bidirectional"))
        lines += ["torch.manual_seed(1)", f"rnn = torch.nn.{layer}({sizes}, {options}).to(input)"]
        lines += ["sources += rnn.parameters()"] * bool(learned)
    expression = _expression(call, route)
    if call.function in ("aten::topk", "aten::convolution_backward"):
        lines += [f"outputs = {expression}", "return [x for x in outputs if x is not None]"]
    elif learned:
        lines += [f"output = {expression}", "torch.manual_seed(2)"]
        lines += [
            "return [output, *torch.autograd.grad(output, sources, torch.randn(output.shape).to(output))]"
        ]
    else:
        lines += [f"output = {expression}", "return [output]"]
    return [f"def run({', '.join(names.values())}):", *(f"    {line}" for line in lines)]
