"""A described call as the public torch code that a person would write for it."""

import re

from xcompat.calls import Call, TensorSpec
from xcompat.ops import family_of
from xcompat.ops.cases import channels_last

_FILLS = {
    "normal": "torch.randn({sizes})",
    "positive": "(torch.rand({sizes}) + 0.5)",
    "causal": "torch.full([{sizes}], -torch.inf).triu(1)",
    "distinct": "torch.rand({sizes}).argsort()",
    "boxes": "(torch.randint(8, [{sizes}]) + torch.tensor([0, 0, 8, 8]))",
    "between_pixels": "((torch.randint({scale:g} + 1, [{sizes}]) + 0.25) * 2 / {scale:g} - 1)",
}


def _operands(call: Call, route: str) -> dict[str, str]:
    """The script's name for each tensor that the family's code uses."""
    code = family_of(call.op).reproducer(call, route)
    names = {name: "x" if name == "self" else name.replace(".", "_") for name in call.tensors}
    return {name: variable for name, variable in names.items() if re.search(rf"\b{variable}\b", code)}


def _tensor(spec: TensorSpec, longer: TensorSpec) -> str:
    steps = [(size, grown - size) for size, grown in zip(spec.shape, longer.shape, strict=True)]
    sizes = [f"{size} + {step} * n" if step else str(size) for size, step in steps]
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


def input_lines(call: Call, route: str, longer: Call | None = None) -> list[str]:
    """`make_inputs`, which returns them by name. With `longer`, the call one step on, they grow with `n`."""
    lines = [f"def make_inputs({'n=0' if longer else ''}):", "    inputs = {"]
    for name, variable in _operands(call, route).items():
        lines.append(f'        "{variable}": {_tensor(call.tensors[name], (longer or call).tensors[name])},')
    return [*lines, "    }", "    return {name: x.to(device) for name, x in inputs.items()}"]


def function_lines(call: Call, route: str) -> list[str]:
    """`run`, which takes the inputs by name and returns a sequence of results."""
    names = _operands(call, route)
    learned = [variable for name, variable in names.items() if call.tensors[name].needs_grad]
    lines = [f"sources = [x.requires_grad_() for x in ({', '.join(learned)},)]"] if learned else []
    *setup, expression = family_of(call.op).reproducer(call, route).splitlines()
    lines += [*setup, f"output = {expression}"]
    if learned:
        gradients = "torch.autograd.grad(output, sources, torch.randn(output.shape).to(output))"
        lines += ["torch.manual_seed(2)", f"return [output, *{gradients}]"]
    else:
        lines += ["return [output] if torch.is_tensor(output) else [x for x in output if x is not None]"]
    return [f"def run({', '.join(names.values())}):", *(f"    {line}" for line in lines)]
