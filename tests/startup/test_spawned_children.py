"""Real torch in real children of multiprocessing. The report is synthetic: it bans oneDNN."""

import multiprocessing
import sys

from support.launching import SOURCE, run, write
from support.reports import CPU, plant, report

from xcompat.store import cache

APP = f"""
import multiprocessing, sys

def tell(depth):
    import torch
    print(torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled(), flush=True)
    if depth:
        start("spawn", depth - 1)

def start(method, depth=0):
    child = multiprocessing.get_context(method).Process(target=tell, args=[depth])
    child.start()
    child.join()

if __name__ == "__main__":
    import shutil, xcompat
    policy = xcompat.configure(flags={{"sdpa.flash": False}}, quiet=True, strict=True)
    shutil.rmtree(sys.argv[2])  # A child that looked for itself would have to probe.
    sys.path[:] = [each for each in sys.path if each != {SOURCE!r}]  # As under an installed hook.
    start(sys.argv[1], depth=1)
    policy.undo()
    start(sys.argv[1])
"""


def test_children_and_theirs_get_the_policy_without_a_probe_until_undo(tmp_path):
    plant(report({"* onednn": "crash", "* *_conv": "unsupported"}, (CPU,)))
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    root = cache.cache_dirs()[0]
    done = run(sys.executable, write(tmp_path / "app.py", APP), method, root)
    assert done.stdout.splitlines() == ["False False", "False False", "True True"], done.stderr
    assert "xcompat" not in done.stderr and not root.exists()


def test_an_app_still_imports_multiprocessing_when_xcompats_files_have_gone(tmp_path):
    plant(report({}, (CPU,)))
    app = """
import sys, xcompat
xcompat.configure(quiet=True)
sys.modules["xcompat.process.inheritance"] = None
import multiprocessing
print("running")
"""
    done = run(sys.executable, write(tmp_path / "app.py", app))
    assert done.stdout.strip() == "running" and "cannot protect the app's child processes" in done.stderr
