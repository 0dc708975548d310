"""The first release's own code sets an app up; then its source is replaced, in place, by today's."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.faults import CONV, Fault, broken
from support.launching import SOURCE, python_with_only_torch, run, write

from xcompat.records import from_json, to_json
from xcompat.tuning.measuring import Tuning

RELEASE = "75d5946"
pytestmark = pytest.mark.skipif(
    sys.platform == "win32" or not hasattr(torch.library, "get_kernel"),
    reason="needs POSIX exit codes, and a torch whose kernels can be broken at one shape",
)
CRASHES, CRAWLS = (2, 24, 37, 41), (2, 8, 64, 64)
APP = """
import glob, json, runpy, sys

for extension in glob.glob("custom_nodes/*/prestartup_script.py"):
    runpy.run_path(extension)
import torch

seen = {"flash": torch.backends.cuda.flash_sdp_enabled(), "onednn": []}
for shape in map(json.loads, sys.argv[1:]):
    image, weight = torch.randn(shape), torch.randn(8, shape[1], 3, 3)
    with torch.profiler.profile() as profile:
        got = torch.conv2d(image, weight)
    assert torch.allclose(got.double(), torch.conv2d(image.double(), weight.double()), atol=1e-3)
    seen["onednn"].append(any("mkldnn" in event.name for event in profile.events()))
print(json.dumps(seen))
"""
INTERFACE = """
import inspect, json, pkgutil, typer, xcompat
from xcompat.cli.app import build_app

names = [f"xcompat:{name}" for name in ("configure", "decide", "detect", "explain", "probe")] + [
    "xcompat.probing.results:Report", "xcompat.records:from_json", "xcompat.calls:Watch",
    "xcompat.diagnosis:explain_stream", "xcompat.policy.settings:load",
]
found = [f"export {name}" for name in xcompat.__all__ if getattr(xcompat, name)]
for name in names:
    for place, each in enumerate(inspect.signature(pkgutil.resolve_name(name)).parameters.values()):
        found.append(f"{name} {each.name} {'by name' if each.kind == each.KEYWORD_ONLY else place}")
root = typer.main.get_command(build_app())
for name, command in {"": root, **root.commands}.items():
    found += [f"xcompat {name} {flag}" for each in command.params for flag in each.opts]
print(json.dumps(found))
"""


def keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{path}[]")}
    items = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(keys(item, f"{path}.{key}") for key, item in items))


@pytest.fixture(scope="module")
def upgrade(tmp_path_factory):
    archive = ["git", "-C", str(Path(SOURCE).parent), "archive", "--format=zip", RELEASE, "src"]
    released = subprocess.run(archive, capture_output=True).stdout if shutil.which("git") else b""
    if not released:
        pytest.skip(f"needs git, and a clone whose history has {RELEASE}")
    top = tmp_path_factory.mktemp("upgrade")
    zipfile.ZipFile(io.BytesIO(released)).extractall(top)
    app = write(top / "app" / "main.py", APP).parent
    write(app / "comfy" / "ops.py")
    write(app / "xcompat.ini", "[flags]\nsdpa.flash = off")
    log = write(top / "log.txt", "RuntimeError: GET was unable to find an engine to execute this computation")
    python = python_with_only_torch(app / "venv")
    variables = broken(top, Fault(CONV, "abort", shape=CRASHES), Fault(CONV, "slow", shape=CRAWLS))
    variables = {name: value for name, value in variables.items() if not name.startswith("XCOMPAT_")} | {
        "PYTHONPATH": variables["PYTHONPATH"].split(os.pathsep)[0],
        "XCOMPAT_CACHE_DIR": str(top / "cache"),
        "XDG_CONFIG_HOME": str(top / "config"),
        "OMP_NUM_THREADS": "1",  # On busy cores, spinning threads cost as much as the delay.
        "CUDA_VISIBLE_DEVICES": "",
        "NVIDIA_API_KEY": "a secret that is part of the stack's key",
    }

    def installed(code, *arguments):
        code = f"import sys; sys.path[0] = {str(top / 'src')!r}\n{code}"
        return run(sys.executable, "-c", code, *arguments, env=variables, cwd=app)

    def xcompat(*arguments):
        return installed("import xcompat.__main__", *arguments)

    def answers():
        commands = [[name, "--app", app] for name in ("probe", "detect", "report")]
        found = {each[0]: xcompat(*each, "--json") for each in (*commands, ["learned"], ["explain", log])}
        return {
            name: json.loads(done.stdout) for name, done in {**found, "api": installed(INTERFACE)}.items()
        }

    assert xcompat("install", app).returncode == 0
    crashed = xcompat("run", "--", "main.py", list(CRASHES))
    assert (crashed.returncode, "is stored" in crashed.stderr) == (-signal.SIGABRT, True), crashed.stderr
    tuning = json.loads(xcompat("tune", "--json", "--", "main.py", list(CRAWLS)).stdout)
    assert [row["after"]["route"] != row["before"]["route"] for row in tuning["rows"]] == [True]
    old = answers()

    shutil.rmtree(top / "src")
    shutil.copytree(SOURCE, top / "src")
    started = run(python, "main.py", list(CRASHES), list(CRAWLS), [2, 16, 50, 50], env=variables, cwd=app)
    return SimpleNamespace(old=old, new=answers(), started=started, tuning=tuning)


def test_the_old_hook_applies_the_old_routes_and_settings(upgrade):
    assert upgrade.started.returncode == 0, upgrade.started.stderr
    assert json.loads(upgrade.started.stdout) == {"flash": False, "onednn": [False, False, True]}


def test_the_old_routes_are_listed_as_they_were(upgrade):
    def stored(answers):
        decisions = answers["probe"]["policy"]["decisions"]
        return {(each["source"], each["only"], each["reason"]) for each in decisions if each["only"]}

    assert {source for source, *_ in stored(upgrade.old)} == {"learned", "tuned"}
    assert stored(upgrade.old) == stored(upgrade.new)
    assert [rule["id"] for rule in upgrade.new["learned"]["rules"]] == [
        upgrade.old["learned"]["rules"][0]["id"]
    ]


@pytest.mark.parametrize("command", ["probe", "detect", "report", "learned", "explain"])
def test_no_json_key_is_gone(upgrade, command):
    assert keys(upgrade.old[command]) - keys(upgrade.new[command]) == set()


def test_no_json_key_of_tune_is_gone(upgrade):
    assert keys(upgrade.tuning) - keys(to_json(from_json(Tuning, upgrade.tuning))) == {
        ".schema"
    }  # Added as it is printed.


def test_no_flag_import_or_argument_is_gone(upgrade):
    assert "xcompat probe --refresh" in upgrade.old["api"]
    assert set(upgrade.old["api"]) - set(upgrade.new["api"]) == set()
