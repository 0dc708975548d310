import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import xcompat
from xcompat.process import dependencies

BORROWER = """
from xcompat.process.dependencies import borrow
borrow()
from packaging.version import Version
from xcompat.text import decode
print(decode("[routes]".encode("utf-16")), Version("2.10") > Version("2.9"))
"""


@pytest.mark.parametrize("compiled", [True, False], ids=["same Python", "another Python's binaries"])
def test_a_python_with_no_packages_borrows_what_it_needs(tmp_path, compiled):
    lent = json.loads(dependencies.offer())
    if not compiled:
        package = Path(lent["charset_normalizer"], "charset_normalizer")
        shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("*.so", "*.pyd"))
        lent["charset_normalizer"] = str(tmp_path)
    code = f"import sys; sys.path.append({str(Path(xcompat.__file__).parents[1])!r})" + BORROWER
    variables = os.environ | {dependencies.LENT: json.dumps(lent)}
    done = subprocess.run([sys.executable, "-I", "-S", "-c", code], env=variables, capture_output=True)
    assert done.stdout.split() == [b"[routes]", b"True"], done.stderr
