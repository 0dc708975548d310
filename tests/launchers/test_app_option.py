"""`--app`: commands about an app's own Python."""

import json
import os
import signal
import sys

import pytest
from support.faults import CONV, Fault, broken
from support.launching import make_venv, python_with_only_torch, site_of, write, xcompat

from xcompat.errors import UsageError
from xcompat.launchers.app_option import interpreter_of
from xcompat.store import app_variables

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links, shells and exit codes")
PYTHON = "python.exe" if sys.platform == "win32" else "python"


@pytest.mark.parametrize(
    "given", ["", "ComfyUI", "ComfyUI/main.py", "python_embeded", f"python_embeded/{PYTHON}"]
)
def test_a_portable_app_is_found_from_any_part(tmp_path, given):
    app = write(tmp_path / "portable" / "ComfyUI" / "main.py").parent
    write(app / "comfy" / "ops.py")
    python = write(app.parent / "python_embeded" / PYTHON)
    settings = write(app / "xcompat.ini")
    found = interpreter_of(f"portable/{given}")
    assert (found.python, found.folder) == (str(python), str(app.parent))
    assert found.variables["XCOMPAT_SETTINGS"] == str(settings)


@pytest.mark.parametrize(("given", "advice"), [("", "empty"), ("absent", "does not exist"), (".", "no venv")])
def test_a_path_without_a_python_is_refused(given, advice):
    with pytest.raises(UsageError, match=advice):
        interpreter_of(given)


def test_the_apps_torch_is_the_one_that_is_described_and_shared_without_its_home(tmp_path):
    python = make_venv(tmp_path / "home" / "margarethe" / "venv")
    app, torch = python.parents[2], site_of(python) / "torch"
    write(torch / "version.py", "__version__ = '2.3.45'\ncuda = None\nhip = None")
    write(torch / "__init__.py", "raise OSError('cannot load ' + __file__)")
    write(app / "json.py", "raise SystemExit('the app has its own module')")
    screen = xcompat("detect", "--app", app).stdout
    assert "torch 2.3.45" in screen and str(python) in screen and "xcompat's own" not in screen
    own = xcompat("detect").stdout
    assert sys.executable in own and "--app" in own

    failed = xcompat("probe", "--json", "--app", python)
    assert (failed.returncode, json.loads(failed.stdout)["environment"]["torch"]["version"]) == (1, "2.3.45")
    shared = xcompat("report", "--app", app).stdout
    assert "cannot load" in shared and "margarethe" not in shared
    assert xcompat("probe", "--app", app, "--device", "gpu").returncode == 2


@posix
def test_a_python_that_gives_no_answer_is_named(tmp_path):
    write(tmp_path / "python", "#!/bin/sh\nexit 9").chmod(0o755)
    done = xcompat("detect", "--app", "python")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "exited with code 9" in done.stderr


def test_the_command_in_a_python_without_typer_points_to_the_option(python):
    done = xcompat("run", "--", python, "-m", "xcompat", "probe")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and f'--app "{python}"' in done.stderr


@posix
def test_the_probe_shares_the_apps_cache_and_settings_and_a_crash_blames_them(tmp_path):
    environment = broken(tmp_path, Fault(CONV, "abort")) | {"XCOMPAT_CACHE_DIR": "cache"}
    app = write(
        tmp_path / "app" / "main.py", "import torch; torch.nn.Conv2d(8, 16, 3)(torch.randn(2, 8, 37, 41))"
    )
    python_with_only_torch(app.parent / "venv")
    settings = write(app.parent / "xcompat.ini", "[routes]\nconv2d = stock")

    screen = xcompat("probe", "--app", "app", env=environment).stdout
    assert "CRASH" in screen and f"Remove that route from {settings}" in screen and "way around" not in screen
    died = xcompat("run", "--", app, env=environment)
    assert died.returncode == -signal.SIGABRT and "Testing" not in died.stderr
    assert (
        str(settings) in died.stderr.splitlines()[-2]
        and "start the app again" in died.stderr.splitlines()[-1]
    )
    assert not os.listdir(tmp_path / "cache" / "journals")  # No recorded run is asked for.

    other = write(tmp_path / "other.ini")
    shared = xcompat("report", "--app", "app", "--settings", other.name, env=environment).stdout
    assert "other.ini" in shared and "way around each" in shared
    tuned = xcompat("tune", "--json", "--app", "app", "--budget", "0.001", env=environment)
    assert json.loads(tuned.stdout)["out_of_time"] > 0 and "tune -- COMMAND" in tuned.stderr


def test_the_apps_own_gpu_variables_are_used_unless_set_here(tmp_path, monkeypatch):
    python = make_venv(tmp_path / "venv")
    names = ("HSA_OVERRIDE_GFX_VERSION", "HIP_VISIBLE_DEVICES", "API_TOKEN")
    with monkeypatch.context() as app:
        app.setattr(sys, "executable", str(python))
        for name in names:
            app.setenv(name, "1")
        app_variables.remember()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    spy = f"print(*map(os.environ.get, {names}), file=open({str(tmp_path / 'seen')!r}, 'w'), flush=True)"
    write(site_of(python) / "seen.pth", f"import os; {spy}")
    assert "Using HSA_OVERRIDE_GFX_VERSION as at" in xcompat("detect", "--app", python).stderr
    assert (tmp_path / "seen").read_text().split() == ["1", "0", "None"]
