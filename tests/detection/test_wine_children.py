"""Child processes on Windows Python under Wine: exit codes, and the Job Object."""

import shutil

import pytest
from support import rigs
from support.standins import Machine

pytestmark = pytest.mark.rig
ENTRY = """
import dataclasses, faulthandler, os, subprocess, sys, time

@dataclasses.dataclass
class Do:
    order: str

@dataclasses.dataclass
class Started:
    pids: tuple[int, ...]

def serve(channel):
    order = channel.hear().order
    if order == "abort":
        os.abort()
    if order == "fault":
        faulthandler._read_null()
    sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    channel.tell(Started((os.getpid(), sleeper.pid)))
    time.sleep(100)
"""
START = """
import ctypes, json, os, subprocess, sys
from entry import Do
from xcompat.process.exits import describe_exit
from xcompat.process.child import Child

def start(order):
    child = Child("entry")
    child.send(Do(order))
    return child, child.receive(60)

def watch(pids):
    return [ctypes.windll.kernel32.OpenProcess(0x100000, False, pid) for pid in pids]

def ended(handles, milliseconds):
    return [ctypes.windll.kernel32.WaitForSingleObject(handle, milliseconds) == 0 for handle in handles]
"""


@pytest.fixture
def windows(standins, tmp_path):
    machine = Machine(standins, tmp_path / "Józef 日本", windows=True)
    (machine.site / "entry.py").write_text(ENTRY)
    (machine.site / "parent.py").write_text(START)
    return lambda script: machine.run("-c", f"from parent import *\n{script}")


def test_crashes_come_back_as_ntstatus_codes(windows):
    said = windows("print(json.dumps([describe_exit(start(order)[1].code) for order in ('abort', 'fault')]))")
    assert said == ["aborted (0xC0000409)", "accessed invalid memory (0xC0000005)"]


def test_closing_a_child_ends_its_whole_tree(windows):
    script = """
child, answer = start("sleep")
handles = watch(answer.pids)
before = ended(handles, 0)
child.close()
print(json.dumps([before, ended(handles, 10000)]))
"""
    assert windows(script) == [[False, False], [True, True]]


def test_a_killed_parent_leaves_no_process(windows):
    script = """
code = "from parent import *; child, answer = start('sleep'); print(list(answer.pids), flush=True)"
code += "; child.receive(100)"
app = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
handles = watch(json.loads(app.stdout.readline()))
before = ended(handles, 0)
app.kill()
print(json.dumps([before, ended(handles, 10000)]))
"""
    assert windows(script) == [[False, False], [True, True]]


def test_embedded_python_which_ignores_pythonpath_can_detect(standins, tmp_path):
    home, embedded = rigs.folder("wine") / "windows", tmp_path / "python embeded é"
    shutil.copytree(
        home, embedded, ignore=lambda _, names: [n for n in names if not n.endswith((".dll", ".exe"))]
    )
    for dll in (home / "Library/bin").glob("ffi*.dll"):
        shutil.copy(dll, embedded)
    folders = [home / "Lib", home / "DLLs", home / "Lib/site-packages"]
    (embedded / "python310._pth").write_text("\n".join(map(rigs.wine_path, folders)))
    standins.install("zluda-vosen", embedded / "nvcuda.dll")
    machine = Machine(standins, tmp_path, windows=True)
    machine.variables["STANDIN_HIP_CARDS"] = "Radeon|gfx1100|24576|0"
    app = (
        f"import json, sys; sys.path.append({rigs.wine_path(rigs.SOURCE)!a}); import xcompat;"
        "print(json.dumps([sys.flags.isolated, xcompat.detect().devices[0].name]))"
    )
    command = [rigs.wine_path(embedded / "python.exe"), "-c", app]
    script = f"import subprocess; print(subprocess.check_output({command!a}).decode())"
    assert machine.run("-c", script) == [1, "Radeon [ZLUDA]"]
