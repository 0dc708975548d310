"""A function of xcompat called in another Python, which has neither xcompat nor its dependencies."""

import importlib
import os
from dataclasses import replace
from unittest import mock

import pytest
from support.launching import write

from xcompat.calls import TensorSpec
from xcompat.errors import UsageError, XcompatError
from xcompat.process.jobs import Interpreter, run_job

WORK = """
import os, sys
from xcompat import errors
from xcompat.calls import TensorSpec
from xcompat.progress import Progress

def double(spec: TensorSpec, *, progress: Progress) -> tuple[TensorSpec, ...]:
    print("noise", flush=True)
    progress.step("Doubling", 1, 2)
    progress.compiling(0.0)
    return spec, TensorSpec(spec.shape + (2,), spec.dtype)

def surroundings() -> tuple[str, ...]:
    import filelock
    return sys.executable, os.getcwd(), os.environ["WHERE"]

def fail(kind: str) -> None:
    raise getattr(errors, kind)("as asked") if kind else os._exit(80)
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "lib" / "job_work.py", WORK).parent)
    return importlib.import_module("job_work")


@pytest.fixture
def there(python, work, tmp_path):
    path = tuple(each for each in Interpreter.current(()).import_path if not each.endswith("-packages"))
    return Interpreter(str(python), str(tmp_path / "lib"), os.environ | {"WHERE": "there"}, import_path=path)


def test_values_and_progress_are_the_same_there_as_here(there, work):
    for interpreter in (there, None):
        progress, spec = mock.Mock(), TensorSpec((3,), "float16")
        assert run_job(interpreter, work.double, spec, progress=progress) == (
            spec,
            replace(spec, shape=(3, 2)),
        )
        assert progress.mock_calls == [mock.call.step("Doubling", 1, 2), mock.call.compiling(0.0)]


def test_the_job_meets_the_interpreter_that_was_described(there, work):
    assert run_job(there, work.surroundings) == (there.python, there.folder, "there")


@pytest.mark.parametrize(
    ("asked", "kind", "words"),
    [
        ("UsageError", UsageError, "as asked"),
        ("XcompatError", XcompatError, "as asked"),
        ("", XcompatError, "80"),
    ],
)
def test_errors_are_raised_here(there, work, asked, kind, words):
    with pytest.raises(XcompatError, match=words) as raised:
        run_job(there, work.fail, asked)
    assert raised.type is kind
