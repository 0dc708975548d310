"""`xcompat run` protects unmodified diffusers and transformers programs."""

import importlib.util
import sys

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("library", "app", "stack"),
    [
        ("diffusers", "diffusers_app.py", "no-runtime-engines"),
        ("diffusers", "diffusers_app.py", "no-forward-engines"),
        ("transformers", "clip_app.py", "no-nvrtc-builtins"),
    ],
)
def test_run_protects_an_app(rig, library, app, stack):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    stock, protected = rig.together(
        lambda: rig.python(stack, app),
        lambda: rig.python(stack, "-m", "xcompat", "run", "--", sys.executable, app),
    )
    assert protected.returncode == 0
    assert "matches float64" in protected.stdout
    assert stock.returncode != 0, "the stack does not break stock torch"
