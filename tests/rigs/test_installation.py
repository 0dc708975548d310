"""xcompat as users install it. pip needs a package index for the build's own requirements."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.rig
ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    """By way of the source archive, so that both must be whole."""
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    (built,) = folder.glob("xcompat-*-py3-none-any.whl")
    return built


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_xcompat_probes_and_leaves_torch_alone(source, tmp_path):
    venv = tmp_path / "app venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "app.pth").write_text(sysconfig.get_path("purelib"))  # The app's torch, and pip.
    run(venv / "bin/python", "-m", "pip", "install", source(tmp_path))
    assert sorted(path.name for path in site.iterdir() if path.suffix != ".dist-info") == [
        "app.pth",
        "xcompat",
    ]

    where = run(venv / "bin/python", "-c", "import xcompat; print(xcompat.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(site)
    report = json.loads(run(venv / "bin/xcompat", "probe", "--device", "cpu", "--json", cwd=tmp_path))
    assert report["environment"]["torch"]["version"] == torch.__version__
    assert "ok" in {each["status"] for each in report["results"] if each["op"] == "conv2d"}
    (log := tmp_path / "app.log").write_text("RuntimeError: HIP error: invalid device function\n")
    assert json.loads(run(venv / "bin/xcompat", "explain", "--json", log))["diagnoses"]
