import json
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from xcompat.cli.app import main

DATA = Path(__file__).with_name("data")


class Done(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def healthy():
    return json.loads((DATA / "h200-healthy.json").read_text())


@pytest.fixture
def broken():
    return json.loads((DATA / "h200-descriptor-12-aborts.json").read_text())


@pytest.fixture
def report(monkeypatch, capsys, tmp_path):
    """Runs `xcompat report`. An argument that is a dict or bytes is saved, and stands for its file."""

    def as_argument(index, value):
        if not isinstance(value, (dict, bytes)):
            return str(value)
        path = tmp_path / f"saved-{index}.json"
        path.write_bytes(value if isinstance(value, bytes) else json.dumps(value).encode())
        return str(path)

    def run(*arguments):
        monkeypatch.setattr(
            sys, "argv", ["xcompat", "report", *(as_argument(*each) for each in enumerate(arguments))]
        )
        with pytest.raises(SystemExit) as ending:
            main()
        return Done(ending.value.code, *capsys.readouterr())

    return run
