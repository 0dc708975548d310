"""The first kernel on a device."""

from __future__ import annotations

import torch

from xcompat.ops import private
from xcompat.probing.worker.verdicts import verdict_on
from xcompat.process.channel import Message


def run(device: str, flags: dict[str, bool], threads: int | None) -> Message:
    if threads is not None:
        torch.set_num_threads(threads)
    for name, value in flags.items():
        private.set_flag(name, value)
    try:
        if device != "cpu":
            torch.cuda.set_device(device)
        total = (torch.arange(4.0).to(device) + 1).cpu().tolist()
    except RuntimeError as error:
        return verdict_on(error, "cpu")
    return (
        {"status": "ok"}
        if total == [1, 2, 3, 4]
        else {"status": "wrong", "detail": "even an addition is wrong"}
    )
