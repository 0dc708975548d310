"""Recurrent layers one step at a time, and long sequences in chunks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

State = tuple[Tensor, ...]
"""The hidden state, then an LSTM's cell state."""
Direction = Callable[[Tensor, State, Sequence[Tensor], bool], tuple[Tensor, State]]
"""Runs one layer one way: takes its input, first state, weights, and whether it runs backwards."""


class Stack(NamedTuple):
    """The arguments that padded and packed sequences share."""

    state: State
    weights: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool


def layer_by_layer(input: Tensor, stack: Stack, direction: Direction) -> tuple[Tensor, ...]:
    ways = 2 if stack.bidirectional else 1
    each = len(stack.weights) // (stack.layers * ways)
    last_states = []
    for layer in range(stack.layers):
        if layer:
            input = F.dropout(input, stack.dropout, stack.train)
        outputs = []
        for index in range(layer * ways, (layer + 1) * ways):
            first = tuple(part[index] for part in stack.state)
            output, last = direction(input, first, stack.weights[index * each :][:each], bool(index % ways))
            outputs.append(output)
            last_states.append(last)
        input = torch.cat(outputs, -1)
    return input, *(torch.stack(part) for part in zip(*last_states, strict=True))


def stepwise(cell_name: str, has_biases: bool, batch_sizes: list[int]) -> Direction:
    """For rows packed by time step, where step t has `batch_sizes[t]` rows."""
    cell = getattr(torch, f"{cell_name}_cell")
    count = 4 if has_biases else 2

    def step(rows: Tensor, state: State, weights: Sequence[Tensor]) -> State:
        if cell_name != "lstm":
            return (cell(rows, state[0], *weights),)
        if len(weights) == count:
            return tuple(cell(rows, state, *weights))
        biases: Any = weights[2:count] or (None, None)
        gates = F.linear(rows, weights[0], biases[0]) + F.linear(state[0], weights[1], biases[1])
        admit, keep, candidate, emit = gates.chunk(4, 1)
        memory = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        return F.linear(emit.sigmoid() * memory.tanh(), weights[-1]), memory

    def direction(
        input: Tensor, state: State, weights: Sequence[Tensor], backwards: bool
    ) -> tuple[Tensor, State]:
        order = -1 if backwards else 1
        outputs = []
        for rows in input.split(batch_sizes)[::order]:
            live = len(rows)
            stepped = step(rows, tuple(part[:live] for part in state), weights)
            outputs.append(stepped[0])
            if live < len(state[0]):
                stepped = tuple(torch.cat([new, old[live:]]) for new, old in zip(stepped, state, strict=True))
            state = stepped
        return torch.cat(outputs[::order]), state

    return direction


def in_time_chunks(
    input: Tensor, stack: Stack, steps: int, run: Callable[[Tensor, Stack], Sequence[Tensor]]
) -> tuple[Tensor, ...]:
    """For a (time, batch, features) input. `run` gets at most `steps` steps, in one direction."""

    def carry(sequence: Tensor, part: Stack) -> tuple[Tensor, ...]:
        outputs = []
        for chunk in sequence.split(steps):
            output, *state = run(chunk, part)
            outputs.append(output)
            part = part._replace(state=tuple(state))
        return torch.cat(outputs), *part.state

    def direction(
        sequence: Tensor, state: State, weights: Sequence[Tensor], backwards: bool
    ) -> tuple[Tensor, State]:
        single = Stack(
            tuple(part[None] for part in state), weights, stack.has_biases, 1, 0.0, stack.train, False
        )
        output, *last = carry(sequence.flip(0) if backwards else sequence, single)
        return output.flip(0) if backwards else output, tuple(part[0] for part in last)

    return layer_by_layer(input, stack, direction) if stack.bidirectional else carry(input, stack)
