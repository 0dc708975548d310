"""The first kernel on a device."""

import torch

from xcompat.ops import private
from xcompat.probing.supervisor import Reply
from xcompat.probing.tasks import Start
from xcompat.probing.worker.verdicts import verdict_on


def run(task: Start) -> Reply:
    if task.threads is not None:
        torch.set_num_threads(task.threads)
    for name, value in task.flags.items():
        private.set_flag(name, value)
    try:
        if task.device != "cpu":
            torch.cuda.set_device(task.device)
        total = (torch.arange(4.0).to(task.device) + 1).cpu().tolist()
    except RuntimeError as error:
        return verdict_on(error, "cpu", Reply)
    return Reply() if total == [1, 2, 3, 4] else Reply("wrong", "even an addition is wrong")
