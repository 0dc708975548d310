"""Small apps for the launcher tests, and stand-ins for torch, `configure()` and `learn()`."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

SOURCE = str(Path(__file__).parents[2] / "src")
# Not through PYTHONPATH, which would hand xcompat to the apps too.
XCOMPAT = [sys.executable, "-c", f"import sys; sys.path[0] = {SOURCE!r}; import xcompat.__main__"]

# The stand-in tells what a real configure() would have met, and hands the journal to the app.
_STAND_IN = """
import sys, types

def configure(watch, quiet):
    import packaging.version, platformdirs
    startup.watch = watch
    said = f"configured {'after' if 'torch' in sys.modules else 'before'} torch"
    return types.SimpleNamespace(summary=lambda: said, account=lambda: [said])

def learn(call, seen):
    print("asked to learn", call.describe(), file=sys.stderr, flush=True)
    if call.options.get("breaks_learning"):
        raise KeyError(call.device)
    return types.SimpleNamespace(rule=call.options.get("rule"), message="a lesson", blames_settings=False)

startup = sys.modules["xcompat.pipeline.configure"] = types.ModuleType("xcompat.pipeline.configure")
learning = sys.modules["xcompat.learning.replay"] = types.ModuleType("xcompat.learning.replay")
checking = sys.modules["xcompat.checking.session"] = types.ModuleType("xcompat.checking.session")
startup.configure, learning.learn, learning.Sighting, checking.check_until_exit = configure, learn, str, id
"""


def write(path: Path, text: str = "") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def write_stand_ins(site: Path) -> None:
    write(site / "torch" / "__init__.py")
    write(site / "stand_in.py", _STAND_IN)
    write(site / "stand_in.pth", "import stand_in\n")


def make_venv(folder: Path) -> Path:
    """An app's own Python, which has the stand-ins and neither xcompat nor its dependencies."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    write_stand_ins(site_of(python))
    return python


def site_of(python: Path) -> Path:
    return next(python.parents[1].rglob("site-packages"))


def run(*command, **options) -> subprocess.CompletedProcess:
    options.setdefault("input", "")
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def xcompat(*arguments, **options) -> subprocess.CompletedProcess:
    return run(*XCOMPAT, *arguments, **options)


def snapshot(folder: Path) -> dict:
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def python_with_only_torch(folder, *others):
    """An app's own Python: this one's torch, and `others`, without xcompat or what only xcompat needs."""
    import torch

    ours = (
        "xcompat",
        "cffi",
        "pycparser",
        "charset",
        "packaging",
        "platformdirs",
        "typer",
        "rich",
        "onnx",
        ".pth",
    )
    run(sys.executable, "-m", "venv", "--without-pip", folder, check=True)
    python = folder / "bin" / "python"
    site = site_of(python)
    homes = dict.fromkeys(Path(module.__file__).parents[1] for module in (torch, *others))
    for package in (each for home in homes for each in home.iterdir()):
        if not any(name in package.name for name in ours) and not (site / package.name).exists():
            (site / package.name).symlink_to(package)
    assert "No module named 'cffi'" in run(python, "-c", "import cffi").stderr
    return python


def clone(folder: Path) -> Path:
    """What an app loads of a copy of the repository."""
    root = Path(SOURCE).parent
    shutil.copytree(SOURCE, folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for file in (*root.glob("*.py"), *root.glob("xcompat.*"), root / "pyproject.toml"):
        shutil.copy(file, folder)
    return folder
