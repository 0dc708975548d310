"""What a child can import, and the words for its end."""

import shutil
import subprocess
import sys

from support import rigs

from xcompat.process.exits import describe_exit, is_native_crash

ENTRY = """
import dataclasses, importlib.util, xcompat

@dataclasses.dataclass
class Said:
    file: str
    has_neighbour: bool

def serve(channel):
    channel.tell(Said(xcompat.__file__, bool(importlib.util.find_spec("neighbour"))))
"""
APP = """
import sys
sys.path.insert(0, sys.argv[1])
from xcompat.process.child import Child
del sys.path[0]
with Child("entry") as child:
    print(*vars(child.receive(60)).values())
"""


def test_a_child_gets_the_parents_xcompat_but_not_the_packages_beside_it(tmp_path):
    home = tmp_path / "another python"
    shutil.copytree(rigs.SOURCE / "xcompat", home / "xcompat")
    (home / "neighbour.py").touch()
    (tmp_path / "entry.py").write_text(ENTRY)
    said = subprocess.check_output([sys.executable, "-c", APP, home], cwd=tmp_path, text=True)
    assert said.strip() == f"{home / 'xcompat' / '__init__.py'} False"


def test_code_3_is_a_likely_abort_only_on_windows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "linux")
        on_linux = describe_exit(3)
        patch.setattr(sys, "platform", "win32")
        on_windows, is_crash = describe_exit(3), is_native_crash(3)
    assert (on_linux, "aborted" in on_windows, is_crash) == ("exited with code 3", True, False)
