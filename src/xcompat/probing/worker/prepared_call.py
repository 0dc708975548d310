"""One described call, ready to run on any route."""

import contextlib
import functools
import importlib.util
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xcompat.calls import Call, TensorSpec
from xcompat.ops import OPS, family_name, family_of, part_of, private
from xcompat.ops.operation import Operation, dtype_name, operation_for
from xcompat.probing.tasks import AS_THE_APP
from xcompat.probing.worker import operands

_LARGEST_REFERENCE_ON_CPU = 1 << 17


class Unavailable(Exception):
    """The op does not exist in this installation."""


def _load_ops(package: str) -> None:
    """Importing the package would take seconds; its library alone registers the ops."""
    spec = importlib.util.find_spec(package)
    try:
        for library in Path(spec.origin or "").parent.glob("_C*") if spec else ():
            if library.suffix in (".so", ".pyd"):
                torch.ops.load_library(str(library))
    except OSError as error:
        raise Unavailable(f"{package} does not load beside this torch") from error


@functools.cache
def _operation(function: str, device_type: str, package: str | None) -> Operation[Any]:
    if package:
        _load_ops(package)
    if not private.exists(function):
        raise Unavailable(f"{package or 'torch'} has no {function}")
    return operation_for(function, device_type)


def right_answer(operation: Operation[Any], args: Any) -> Any:
    """`args` are in float64. A family's definitions cover the probe's cases, and torch's CPU kernels the rest."""
    definition = part_of(family_name(operation.ops[0]), "reference").get(operation.function)
    is_spared = family_of(operation.ops[0]).cpu_judges_gpu and args[0].device.type != operation.device_type
    if definition is not None and not is_spared:
        with contextlib.suppress(NotImplementedError):
            return definition(args)
    return operation.enter(args)


def _flattened(output: Any) -> list[Any]:
    return list(output) if isinstance(output, (list, tuple)) else [output]


class _Seed(torch.autograd.Function):
    """Starts a backward pass with given gradients; handing them to autograd would import sympy."""

    @staticmethod
    def forward(context: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        return None, *context.gradients


class PreparedCall:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.operation = _operation(call.function, torch.device(call.device).type, OPS[call.op].package)
        specs = {name: spec for name, spec in call.tensors.items() if name != "gradient"}
        self._values = {name: operands.draw(name, spec, call.device) for name, spec in specs.items()}
        self._tensors = {
            name: operands.lay_out(values, call.tensors[name], call.device, call.repeats)
            for name, values in self._values.items()
        }
        self._gradients: dict[int, Tensor] = {}

    @property
    def args(self) -> Any:
        call = self.call
        grown = {name: call.options[name] * call.repeats for name in call.repeated_options}
        return operands.arguments(self.operation, replace(call, options=call.options | grown), self._tensors)

    def objections(self, route: str, args: Any, taken: str) -> list[str]:
        operation = self.operation
        return [] if route == taken else list(operation.route(route).objections_in_probe(operation, args))

    def run(self, route: str, args: Any, taken: str) -> list[Any]:
        """The outputs, then the gradient of each operand that needs one."""
        operation = self.operation
        output = operation.enter(args) if route in (AS_THE_APP, taken) else operation.run(route, args, taken)
        return self._with_gradients(_flattened(operation.comparable(args, output)), self._tensors)

    def _gradient_spec(self, output: Tensor) -> TensorSpec:
        """The call may give the first output's gradient a layout, under the name 'gradient'."""
        given = self.call.tensors.get("gradient")
        if given is not None and (self.call.repeats > 1 or given.shape == output.shape):
            return replace(given, needs_grad=False)
        return TensorSpec(tuple(output.shape), dtype_name(output.dtype))

    def _with_gradients(self, outputs: list[Any], tensors: dict[str, Tensor]) -> list[Any]:
        sources = [tensor for tensor in tensors.values() if tensor.requires_grad]
        if not sources or outputs[0] is None:
            return outputs
        gradients = []
        for index, output in enumerate(outputs):
            spec = self._gradient_spec(output)
            if index not in self._gradients:
                self._gradients[index] = operands.draw(f"gradient {index}", spec, self.call.device)
            values = self._gradients[index]
            if tensors is self._tensors:
                gradients.append(operands.lay_out(values, spec, self.call.device, self.call.repeats))
            else:
                gradients.append(values.to(output.device, output.dtype))
        # autograd's own thread would line up the backward passes of all the worker's threads.
        with torch.autograd.set_multithreading_enabled(False):
            seed = _Seed.apply(gradients, *outputs)  # type: ignore[no-untyped-call]
            found = torch.autograd.grad(seed, sources, allow_unused=True)
        return [*outputs, *found]

    @functools.cached_property
    def expected(self) -> list[Any]:
        largest = max(math.prod(spec.shape) for spec in self.call.tensors.values())
        on_device = family_of(self.call.op).large_reference_on_device and largest > _LARGEST_REFERENCE_ON_CPU
        device = self.call.device if on_device else "cpu"

        def widened(values: Tensor, spec: TensorSpec) -> Tensor:
            dtype = torch.complex128 if values.is_complex() else torch.float64
            is_inexact = values.is_floating_point() or values.is_complex()
            wide = values.to(device, dtype if is_inexact else values.dtype, copy=True)
            return wide.contiguous().requires_grad_(spec.needs_grad)

        tensors = {name: widened(values, self.call.tensors[name]) for name, values in self._values.items()}
        args = operands.arguments(self.operation, self.call, tensors)
        answer = self.operation.comparable(args, right_answer(self.operation, args))
        outputs = self._with_gradients(_flattened(answer), tensors)
        return [None if each is None else each.detach() for each in outputs]

    def synchronize(self) -> None:
        if self.call.device != "cpu":
            torch.cuda.synchronize(self.call.device)
