"""A sitecustomize under which the probe takes the CPU for a Radeon, and oneDNN for MIOpen. A stand-in.

The worker and its kernels are real; only the names in its messages change. STANDIN_FAULTS, if set, holds the
faults of support/faults.py, which STANDIN_MENDED_BY (NAME=value) removes.
"""

import json
import os
import runpy
from pathlib import Path

from xcompat.probing.tasks import RaceReply
from xcompat.process.channel import Channel
from xcompat.process.protocol import Answer, pack

_NAMES = {'"cuda:0"': '"cpu"', '"miopen"': '"onednn"', '"rocm"': '"cpu"'}
_CARD = {"name": "Stand-in Radeon", "runtime": "rocm", "id": "cuda:0", "architecture": "gfx1030"}
_receive, _send = Channel.receive, Channel.send


def receive(channel):
    text = json.dumps(_receive(channel))
    for posed, real in _NAMES.items():
        text = text.replace(posed, real)
    task = json.loads(text)
    if task and task.get("module", "").endswith(".race"):  # A processor's times say nothing about a card's.
        _send(channel, pack(Answer(task["id"], pack(RaceReply()))))
        return receive(channel)
    return task


def send(channel, message):
    if view := message.get("reply", {}).get("view"):
        view["devices"] = [_CARD]
        view["build"] |= {"hip": "6.3", "cuda": None}
    _send(channel, message)


Channel.receive, Channel.send = receive, send
if "STANDIN_FAULTS" in os.environ:
    _name, _, _value = os.environ["STANDIN_MENDED_BY"].partition("=")
    os.environ["KERNEL_FAULTS"] = "[]" if os.environ.get(_name) == _value else os.environ["STANDIN_FAULTS"]
    _injector = runpy.run_path(str(Path(__file__).with_name("fault_injector.py")))
