import json
import os
import subprocess
import sys

import pytest
from support.logs import DATA, sample
from typer.testing import CliRunner

from xcompat.cli.app import build_app
from xcompat.detection.model import Environment
from xcompat.diagnosis.reading import SIZE_LIMIT
from xcompat.probing.results import Report


def run(*arguments, stdin=b"", **variables):
    command = [sys.executable, "-m", "xcompat", "explain", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, env=os.environ | variables)


def test_json_from_a_pipe():
    done = run("-", "--json", stdin=sample("zluda-descriptor").encode("utf-16"))
    answer = json.loads(done.stdout)
    diagnosis = answer["diagnoses"][0]
    assert (done.returncode, answer["schema"], diagnosis["id"]) == (0, 1, "zluda-descriptor")
    assert "[ZLUDA] Unknown descriptor type: 12" in diagnosis["evidence"]
    assert diagnosis["handled"]
    assert "3.9.3" in diagnosis["fix"]


def test_text_from_a_file():
    text = run(DATA / "logs" / "sdpa-no-plans.log").stdout.decode()
    assert text.startswith("Problem: torch 2.5.0")
    assert "configure() handles this" in text
    assert "torch==2.5.1 torchvision==0.20.1 --index-url https://download.pytorch.org/whl/cu124" in text
    assert "Less likely" in text


def test_a_warning_is_cleared_of_another_failure():
    text = run(stdin=b"1Torch was not compiled with flash attention.\nKeyError: 'model'\n").stdout.decode()
    assert "no GPU-stack problem" in text
    assert text.index("KeyError: 'model'") < text.index("Harmless")


def test_log_text_stays_text_even_in_a_legacy_console():
    log = "[/bold] :smile: 模型 \x1b]0;title\x07\x1bc Torch not compiled with CUDA enabled"
    done = run(stdin=log.encode(), PYTHONIOENCODING="cp437")
    assert b"[/bold] :smile: ??" in done.stdout
    assert b"\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("name", "words"), [("gone", b"Cannot read"), ("", b"Cannot read"), ("big", b"512 MiB")]
)
def test_bad_files_are_refused(tmp_path, name, words):
    with (tmp_path / "big").open("wb") as sparse:
        sparse.truncate(SIZE_LIMIT + 1)
    done = run(tmp_path / name, "--json")
    assert (done.returncode, done.stdout) == (2, b"")
    assert words in done.stderr
    assert b"Traceback" not in done.stderr


def test_an_empty_log_is_pointed_out():
    done = run("--json")
    assert (done.returncode, json.loads(done.stdout)["diagnoses"]) == (0, [])
    assert b"empty" in done.stderr


def test_probe_ranks_by_the_machine(monkeypatch):
    stand_in = Report(Environment("zluda", "windows", "3.11"), ())
    monkeypatch.setattr("xcompat.pipeline.probe.probe", lambda progress: stand_in)
    log = "GET was unable to find an engine to execute this computation"
    done = CliRunner().invoke(build_app(), ["explain", "--json", "--probe"], input=log)
    assert json.loads(done.stdout)["diagnoses"][0]["id"] == "zluda-cudnn"


def test_the_library_needs_neither_torch_nor_typer():
    code = "import sys, xcompat; xcompat.explain('x'); sys.exit(bool({'torch', 'typer'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_finding_nothing_still_gives_a_next_step():
    text = run(stdin=b"Segmentation fault\n").stdout.decode()
    assert "xcompat probe --app" in text and "xcompat check" in text
