"""LSTM, GRU and plain recurrent layers, on padded and packed sequences."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from xcompat.ops import LIBRARY, private
from xcompat.ops.operation import GRID_LIMIT, Guard, Operation, Values
from xcompat.ops.rnn import RECURRENT, kernels
from xcompat.ops.rnn.kernels import Stack
from xcompat.ops.route import ELSEWHERE, TORCHS_OWN, Route, Run, map_tensors, tensors_in

_given_up: set[torch.device] = set()
"""Where torch has said that it runs no more RNNs on MIOpen in this process."""


def _is_packed(args: Values) -> bool:
    return not isinstance(args[3], bool)


def _stack(args: Values) -> Stack:
    state, *rest = args[2:] if _is_packed(args) else args[1:8]
    return Stack((state,) if isinstance(state, Tensor) else tuple(state), *rest)


def _runs_padded(args: Values) -> bool:
    """From 2.13 on, torch's LSTM on a CPU unpacks sequences that are all of one length."""
    if not _is_packed(args):
        return True
    is_uniform = args[0].shape[0] == args[1].shape[0] * _stack(args).state[0].shape[1]
    return is_uniform and TorchVersion(torch.version.__version__) >= "2.13.dev0"


def _time_first(tensor: Tensor, args: Values) -> Tensor:
    return tensor.transpose(0, 1) if args[8] else tensor


def _has_scattered_state(args: Values) -> bool:
    return not all(tensor.is_contiguous() for tensor in tensors_in(args[1:]))


def _with_contiguous_state(args: Values, run: Callable[[Values], Any]) -> Any:
    return run((args[0], *map_tensors(Tensor.contiguous, args[1:])))


def _is_too_long(args: Values) -> bool:
    return not _is_packed(args) and _time_first(args[0], args).shape[0] > GRID_LIMIT


def _in_time_chunks(args: Values, run: Callable[[Values], Any]) -> Any:
    def run_chunk(chunk: Tensor, stack: Stack) -> Any:
        state = stack.state[0] if len(stack.state) == 1 else list(stack.state)
        return run((chunk, state, list(stack.weights), *stack[2:], False))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part")  # One layer of several is not.
        output, *state = kernels.in_time_chunks(
            _time_first(args[0], args), _stack(args), GRID_LIMIT // 2 + 1, run_chunk
        )
    return _time_first(output, args), *state


def _stepwise(function: str, args: Values) -> Any:
    stack, cell = _stack(args), function.removeprefix("aten::").partition(".")[0]
    if _is_packed(args):
        return kernels.layer_by_layer(
            args[0], stack, kernels.stepwise(cell, stack.has_biases, args[1].tolist())
        )
    sequence = _time_first(args[0], args)
    steps, batch = sequence.shape[:2]
    direction = kernels.stepwise(cell, stack.has_biases, [batch] * steps)
    output, *state = kernels.layer_by_layer(sequence.flatten(0, 1), stack, direction)
    return _time_first(output.unflatten(0, (steps, batch)), args), *state


class _Stepwise(Route):
    def kernel(self, operation: Recurrent, like: Values, budget: int | None) -> Run:
        return functools.partial(_stepwise, operation.function)


class Recurrent(Operation[Values]):
    overloads = RECURRENT
    routes = {LIBRARY: TORCHS_OWN, "native": TORCHS_OWN, "stepwise": _Stepwise(), **ELSEWHERE}
    guards = (
        Guard("rnn-layout", _has_scattered_state, _with_contiguous_state),
        Guard("rnn-length-limit", _is_too_long, _in_time_chunks),
    )
    above_autocast = True

    def key(self, *args: Any, **kwargs: Any) -> Hashable:
        return super().key(*args, **kwargs), self.autocast_dtype()

    def inner_dtypes(self, args: Values) -> tuple[torch.dtype, ...]:
        dtype = self.autocast_dtype()
        if dtype is None or args[0].dtype == torch.float64:
            return ()
        # cuDNN and MIOpen get float16, whatever autocast was asked for.
        return (dtype,) if self.device_type == "cpu" else (dtype, torch.float16)

    def stock(self, args: Values) -> Any:
        """Only the formula that torch keeps in Python for its compiler takes symbolic sizes."""
        if any(isinstance(size, torch.SymInt) for size in args[0].shape):
            return self._overload.decompose(*args)
        return super().stock(args)

    def enter(self, args: Values) -> Any:
        """A newer torch answers a failure of MIOpen with a warning and its own kernels."""
        if not torch.version.hip:
            return super().enter(args)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            output = super().enter(args)
        if any("MIOpen RNN failed" in str(each.message) for each in said):
            _given_up.add(args[0].device)
        return output

    def is_valid(self, args: Values) -> bool:
        stack = _stack(args)
        if [each.dim() for each in stack.state] != [3] * (2 if "lstm" in self.function else 1):
            return False
        if _is_packed(args) and (args[1].dim(), args[1].dtype) != (1, torch.int64):
            return False
        tensors = self.autocast(
            (args[0], *stack.state, *stack.weights), lambda each, dtype: each.new_empty(0, dtype=dtype)
        )
        operands = {(each.device, each.dtype) for each in tensors}
        return len(operands) == 1 and args[0].numel() > 0

    def taken(self, args: Values) -> str:
        dtype, state = args[0].dtype, _stack(args).state
        if self.device_type != "cpu":
            usable = private.get_flag("cudnn.enabled") and (
                dtype != torch.bfloat16 or private.cudnn_takes(args[0])
            )
        else:
            plain_lstm = "lstm" in self.function and _runs_padded(args) and state[0].shape == state[1].shape
            usable = plain_lstm and private.get_flag("onednn.enabled") and private.onednn_supports(dtype)
        return self.library if usable and args[0].device not in _given_up else "native"


OPERATIONS = (Recurrent,)
