"""The stand-in libraries of native/standins/, and machines laid out from them."""

import json
import os
import shutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
from support import rigs

from xcompat.detection.model import Environment
from xcompat.records import from_json

SOURCES = Path(__file__).parents[2] / "native" / "standins"
KINDS = {
    "cuda": ["cuda.c"],
    "zluda-lshqqytiger": ["cuda.c", "-DLSHQQYTIGER"],
    "zluda-vosen": ["cuda.c", "-DVOSEN"],
    **{f"hip{major}": ["hip.c", f"-DHIP_MAJOR={major}"] for major in (5, 6, 7)},
    "cudnn": ["cudnn.c"],
    "cudnn-vosen": ["cudnn.c", "-DVOSEN"],
    "zluda-library": ["empty.c", '-DMAKER="zluda_blas"'],
    "vendor-library": ["empty.c", '-DMAKER="vendor"'],
}


class Standins:
    """Builds each library once."""

    def __init__(self, folder):
        self._folder = folder
        self._built = {}

    def install(self, kind, path, *options):
        """Put a library of `kind` at `path`, for Windows if that ends in .dll. Returns `path`."""
        windows = path.suffix == ".dll"
        key = (kind, windows or path.name, options)
        if key not in self._built:
            source, *defines = KINDS[kind]
            compiler = ["x86_64-w64-mingw32-gcc"] if windows else ["gcc", "-fPIC", f"-Wl,-soname,{path.name}"]
            built = self._folder / f"{len(self._built)}{path.suffix}"
            flags = ["-shared", "-Wall", "-Wextra", "-Werror", *defines, *options]
            subprocess.run([*compiler, *flags, "-o", built, SOURCES / source], check=True)
            self._built[key] = built
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(self._built[key], path)
        return path


@pytest.fixture(scope="session")
def standins(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("the stand-in libraries need Linux and gcc")
    return Standins(tmp_path_factory.mktemp("standins"))


class Machine:
    """A torch that cannot be imported, a folder on the library search path, and a Python that sees both."""

    def __init__(self, standins, folder, windows=False):
        self.install, self.windows, self.folder = standins.install, windows, folder
        self.site, self.search = folder / "site-packages", folder / "on path"
        self.torch_lib = self.site / "torch" / "lib"
        self.torch_lib.mkdir(parents=True)
        self.search.mkdir()
        self.variables = {}
        self.python = sys.executable
        # Under other names, so that the CUDA libraries of the tests' own torch are not taken for this machine's.
        own = [] if windows else [each for each in sys.path if each.endswith("-packages")]
        self._borrowed = [folder / f"borrowed {number}" for number in range(len(own))]
        for link, target in zip(self._borrowed, own, strict=True):
            link.symlink_to(target)

    def named(self, path):
        return rigs.wine_path(path) if self.windows else str(path)

    def torch(self, version, cuda=None, hip=None, architectures=""):
        package = self.torch_lib.parent
        (package / "__init__.py").write_text("raise SystemExit('detection imported torch')")
        (package / ("_C.pyd" if self.windows else f"_C{EXTENSION_SUFFIXES[0]}")).touch()
        fields = f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\nhip = {hip!r}\n"
        (package / "version.py").write_text(fields)
        binary = "torch_python.dll" if self.windows else "libtorch_python.so"
        (self.torch_lib / binary).write_bytes(f"\0sm_count\0gfx90a\0{architectures}\0".encode())

    def run(self, *arguments):
        """What Python prints, read as JSON."""
        imports = (";" if self.windows else ":").join(
            map(self.named, [self.site, rigs.SOURCE, *self._borrowed])
        )
        search = "WINEPATH" if self.windows else "LD_LIBRARY_PATH"
        inherited = {name: value for name, value in os.environ.items() if "VISIBLE_DEVICES" not in name}
        variables = {**inherited, "PYTHONPATH": imports, search: self.named(self.search), **self.variables}
        python = [rigs.python("wine")] if self.windows else [self.python, "-S"]
        done = subprocess.run([*python, *arguments], env=variables, capture_output=True, timeout=120)
        assert done.returncode == 0, (done.returncode, (done.stdout + done.stderr).decode(errors="replace"))
        return json.loads(done.stdout)

    def detect(self, before="", options=""):
        """Detection in a new process, after the code `before`. `options` are collect_facts' arguments."""
        script = (
            f"{before}\nimport json\nfrom xcompat import detection, records\n"
            "from xcompat.detection.collecting import collect_facts\n"
            f"print(json.dumps(records.to_json(detection.classify(collect_facts({options})))))"
        )
        return from_json(Environment, self.run("-c", script))
