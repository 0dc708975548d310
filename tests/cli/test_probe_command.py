"""`xcompat probe` and the command line around it. The stored reports are synthetic."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from support.processes import command, linux_only, script
from support.reports import CPU, report

import xcompat
from xcompat.policy.model import Policy
from xcompat.probing.results import Report
from xcompat.records import from_json
from xcompat.store import cache, reports

PROBE = [sys.executable, "-m", "xcompat", "probe"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(planted):
    stack = script("from xcompat.store.reports import stack_key; print(stack_key())")
    reports.store(reports.report_name(stack, None), planted)


@pytest.mark.parametrize(
    ("statuses", "code"), [({}, 0), ({"conv2d onednn": "crash"}, 0), ({"fft": "error"}, 1)]
)
def test_json_is_one_object_and_the_exit_code_tells_whether_every_op_has_a_route(statuses, code):
    store(planted := report(statuses, (CPU,)))
    done = command("probe", "--json")
    body = json.loads(done.stdout)
    assert (done.returncode, body["schema"], body["environment"]["runtime"]) == (code, 1, "cpu")
    assert from_json(Report, body) == planted and from_json(Policy, body["policy"]) == xcompat.decide(planted)


def test_version_and_help_work_beside_an_apps_own_json_py(tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('the app has its own module')")
    assert command("--version").stdout == f"xcompat {xcompat.__version__}\n"
    assert "probe" in command("--help").stdout
    usage = command("probe", "-h").stdout
    assert all(f"--{name}" in usage for name in ("device", "full", "refresh", "timeout", "json", "settings"))


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["--device", "gpu"], {}, "'gpu' is not a device"),
        (["--timeout", "-3"], {}, "Give the seconds"),
        (["--settings", "missing.ini"], {}, "Cannot read the settings file missing.ini"),
        (["--fast"], {}, "--fast"),
        ([], {"XCOMPAT_TIMEOUT": "soon"}, "XCOMPAT_TIMEOUT is 'soon'"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, variables, words):
    done = command("probe", *arguments, env=os.environ | variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("torch", "cause"),
    [
        ("raise OSError('[WinError 126] Error loading cublas64_11.dll')", "cublas64_11.dll"),
        ("import os; os.abort()", "abort"),
    ],
)
def test_a_torch_that_cannot_be_imported_gives_the_finding_and_its_fix(tmp_path, torch, cause):
    (tmp_path / "site" / "torch").mkdir(parents=True)
    (tmp_path / "site" / "torch" / "__init__.py").write_text(torch)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    done = command("probe", "--json", env=os.environ | {"PYTHONPATH": path})
    body = json.loads(done.stdout)
    finding = next(each for each in body["environment"]["findings"] if each["id"] == "torch-import-fails")
    assert (done.returncode, body["results"]) == (1, []) and cause in finding["problem"]
    assert finding["fix"] in body["error"] and body["error"] in done.stderr and "Traceback" not in done.stderr
    assert not cache.files(reports.FOLDER)


def test_disabled_it_tests_nothing_and_says_so():
    done = command("probe", "--json", env=os.environ | {"XCOMPAT_DISABLE": "1"})
    assert (done.returncode, json.loads(done.stdout)["results"]) == (0, [])
    assert "XCOMPAT_DISABLE" in done.stderr and not cache.cache_dirs()[0].exists()


def _in_a_terminal(**variables):
    ours, theirs = os.openpty()
    plain = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    output = b""
    with subprocess.Popen(PROBE, stdout=theirs, stderr=theirs, env=plain | {"TERM": "xterm", **variables}):
        os.close(theirs)
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    return output


@linux_only
def test_a_terminal_gets_colour_unless_no_color():
    store(report(devices=(CPU,)))
    plain = _in_a_terminal(NO_COLOR="1")
    assert b"\x1b[32m" in _in_a_terminal() and b"\x1b" not in plain and CPU.name.encode() in plain


def test_a_devices_name_stays_text_in_a_legacy_code_page():
    store(report(devices=(replace(CPU, name="[bold]\u663e\u5361\x1b[2J"),)))
    done = command("probe", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "[bold]??" in done.stdout and "\x1b" not in done.stdout


@linux_only
@pytest.mark.parametrize("arguments", [["probe"], ["probe", "--json"], ["--version"]])
def test_a_closed_pipe_ends_quietly(arguments, monkeypatch):
    store(report(devices=(CPU,)))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROBE[:-1], *arguments], stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
