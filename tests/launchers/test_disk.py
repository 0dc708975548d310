"""What `xcompat run` leaves on a disk, and what it does without one."""

import os
import sys

import pytest
from support.launching import XCOMPAT, run, snapshot, write, xcompat

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")


def test_no_secret_is_on_disk_while_the_app_runs(python, tmp_path, private_home):
    look = f"""if True:
        import os, shutil
        os.environ.update(NVIDIA_API_KEY="hush1", UNSUSPICIOUS="hush2", HIP_MIRROR="https://al:hush3@example.org")
        import torch
        os.write(2, b"hush6" * 100_000)
        shutil.copytree(os.environ["XCOMPAT_RUN_FOLDER"], "as-killed", ignore=shutil.ignore_patterns("mail"))
        assert os.path.exists("as-killed/booted") and os.listdir({str(private_home / "cache" / "apps")!r})
    """
    variables = os.environ | {"CUDA_TOKEN": "hush4", "OTHER": "hush5", "HIP_VISIBLE_DEVICES": "73"}
    assert xcompat("run", "--", python, "-c", look, env=variables).returncode == 0
    stored = b"".join(filter(None, (snapshot(tmp_path) | snapshot(private_home)).values()))
    assert b"hush" not in stored and b'"HIP_VISIBLE_DEVICES":"73"' in stored


def test_a_crash_is_replayed_with_the_apps_own_secrets(python, tmp_path):
    """They may be part of the stack's key, under which the route must be stored."""
    write(
        tmp_path / "spy" / "sitecustomize.py", "import os; os.write(2, os.environb.get(b'CUDA_TOKEN', b''))"
    )
    code = "import os; os.environ['CUDA_TOKEN'] = 'hush'; import torch; os.abort()"
    done = xcompat("run", "--", python, "-c", code, env=os.environ | {"PYTHONPATH": "spy"})
    assert "hush" in done.stderr and "next run records" in done.stderr


@pytest.mark.parametrize("limited", ["xcompat", "the app"])
def test_the_app_starts_protected_where_no_file_can_be_written(python, private_home, limited):
    limit = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh"]
    app = [python, "-c", "import torch; print('started'); exit(7)"]
    done = (
        run(*limit, *XCOMPAT, "run", "--", *app)
        if limited == "xcompat"
        else xcompat("run", "--", *limit, *app)
    )
    assert (done.returncode, done.stdout) == (7, "started\n")
    assert done.stderr.endswith("xcompat: configured before torch\n")
    assert not os.listdir(private_home / "cache" / "journals")


def test_the_real_probe_needs_no_file():
    limit = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh"]
    done = run(*limit, *XCOMPAT, "run", "--", sys.executable, "-c", "import torch; print('started')")
    assert done.stdout == "started\n" and "guards on" in done.stderr.splitlines()[-1], done.stderr
