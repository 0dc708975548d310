"""One layer of an LSTM or a GRU by its definition."""

from typing import Any

import torch
from torch import Tensor

_MOST_STEPS = 1000


def _step(row: Tensor, state: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    given, kept = row @ weights[0].T + weights[2], state[0] @ weights[1].T + weights[3]
    if len(state) == 2:
        admit, keep, candidate, emit = (given + kept).chunk(4, -1)
        memory = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        return [emit.sigmoid() * memory.tanh(), memory]
    reset, update, _ = (given + kept).sigmoid().chunk(3, -1)
    return [(1 - update) * (given.chunk(3, -1)[2] + reset * kept.chunk(3, -1)[2]).tanh() + update * state[0]]


def _layer(args: Any) -> tuple[Tensor, ...]:
    input, first, weights, *_, bidirectional, batch_first = args
    if len(weights) != 4 * (1 + bidirectional) or args[4] > 1 or batch_first or len(input) > _MOST_STEPS:
        raise NotImplementedError
    outputs, last = [], []
    for way, order in enumerate((1, -1)[: 1 + bidirectional]):
        states = [[part[way] for part in ([first] if isinstance(first, Tensor) else first)]]
        for row in input.unbind()[::order]:
            states.append(_step(row, states[-1], weights[4 * way :]))
        outputs.append(torch.stack([state[0] for state in states[1:]][::order]))
        last.append(states[-1])
    return torch.cat(outputs, -1), *map(torch.stack, zip(*last, strict=True))


REFERENCES = {"aten::lstm.input": _layer, "aten::gru.input": _layer}
