"""Real deaths of processes that keep a journal. torch and `learn()` are stand-ins here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.launching import run, write

from xcompat.launchers.running import launch
from xcompat.learning.journal_reader import parse
from xcompat.process.dependencies import BOOT_FILE, LENT, offer

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals or fork")
APP = f"""
import faulthandler, os, runpy, signal, sys, threading
runpy.run_path({str(BOOT_FILE)!r})
import stand_in, torch
from xcompat.calls import Call, TensorSpec

watch = stand_in.startup.watch
print("thorough" if watch.thorough else "light", flush=True)

def call(size, **options):
    tensors = {{"input": TensorSpec((size,), "float16")}}
    return Call("conv2d", "aten::convolution", "float16", tensors, options)

def begin(size, **options):
    watch.observer.begin(call(size, **options), "cudnn")

def end(size):
    watch.observer.end(call(size))

exec(sys.argv[1])
"""


@pytest.fixture
def start(python, tmp_path, monkeypatch):
    """Starts the app as an installed hook does, and runs some code in it."""
    monkeypatch.setenv(LENT, offer())
    write(tmp_path / "app.py", APP)
    return lambda code="": run(python, "app.py", code)


def leftovers():
    return list(Path(os.environ["XCOMPAT_CACHE_DIR"], "journals").iterdir())


def test_a_healthy_run_leaves_nothing(start):
    assert start("begin(1); end(1)").stdout == "light\n"
    assert leftovers() == []


@pytest.mark.parametrize("death", ["os.abort()", "faulthandler._read_null()"])
def test_the_next_start_names_the_call_and_learns(start, death):
    died = start(f"begin(1); end(1); begin(2, rule=1); begin(3); end(3); {death}")
    assert 'app.py", line' in died.stderr  # The app's own console still shows the traceback.
    done = start()
    assert "last time, the app crashed in native code" in done.stderr
    assert "during conv2d in float16 on cpu (input 2), called from " in done.stderr
    assert (done.stderr.count("asked to learn"), done.stdout, leftovers()) == (1, "light\n", [])


def test_the_calls_of_all_threads_are_tried(start):
    start("begin(1, rule=1); t = threading.Thread(target=begin, args=[2]); t.start(); t.join(); os.abort()")
    asked = [line[-9:] for line in start().stderr.splitlines() if line.startswith("asked")]
    assert asked == ["(input 2)", "(input 1)"]


def test_a_crash_outside_any_call_turns_recording_on_until_it_has_been_used(start):
    start("begin(1); end(1); os.abort()")
    assert start().stdout == "thorough\n"  # Opened and closed: it made no call.
    assert start("begin(1); end(1)").stdout == "thorough\n"
    assert (start().stdout, leftovers()) == ("light\n", [])


def test_recording_ends_even_if_it_does_not_help(start):
    start("os.abort()")
    assert start("begin(1); os.abort()").stdout == "thorough\n"
    done = start()
    assert (done.stdout, "did not lead to a way around" in done.stderr) == ("light\n", True)


def test_a_failure_to_learn_does_not_cost_the_protection(start):
    start("begin(1, breaks_learning=1); os.abort()")
    assert start().stderr.endswith("xcompat: configured before torch\n")
    assert "last time" not in start().stderr


def test_a_long_recording_stays_small_and_keeps_the_open_call(start):
    start("begin(7, rule=1)\nfor _ in range(6000): begin(1); end(1)\nos.abort()")
    assert leftovers()[0].stat().st_size < 1 << 20  # Of nearly 2 MB written.
    assert "asked to learn conv2d in float16 on cpu (input 7)" in start().stderr


@posix
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGHUP"])
def test_a_kill_teaches_nothing(start, python, name, capfd):
    code = f"begin(1, rule=1); os.kill(os.getpid(), signal.{name})"
    start(code)
    assert launch([str(python), "app.py", code]).failure is None
    assert capfd.readouterr() == ("light\n", "xcompat: configured before torch\n")
    assert leftovers() == []


def test_a_running_sibling_is_left_alone_and_a_kill_of_it_teaches_nothing(start, python):
    code = "begin(1, rule=1); print(os.getpid(), flush=True); input()"
    with subprocess.Popen([python, "app.py", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sibling:
        sibling.stdout.readline()
        pid = int(sibling.stdout.readline())
        assert (start().stderr, len(leftovers())) == ("xcompat: configured before torch\n", 1)
        sibling.terminate() if sys.platform == "win32" else os.kill(pid, 9)
    assert start().stderr == "xcompat: configured before torch\n"


def test_a_crash_is_seen_although_the_app_took_faulthandler_back(start):
    start("faulthandler.enable(); begin(1, rule=1); os.abort()")
    assert "asked to learn" in start().stderr


@posix
def test_a_forked_child_keeps_its_own_journal(start):
    start("begin(1)\nif os.fork() == 0: begin(2, rule=1); os.abort()\nos.wait(); end(1)")
    assert "asked to learn conv2d in float16 on cpu (input 2)" in start().stderr
    assert leftovers() == []


@posix
def test_run_learns_at_once_behind_a_script_that_hides_the_exit_code(start, python, tmp_path, capfd):
    write(tmp_path / "webui.sh", f'"{python}" app.py "begin(5, rule=1); os.abort()"; true')
    outcome = launch(["webui.sh"])
    err = capfd.readouterr().err
    assert (outcome.code, "Fatal Python error" in outcome.failure) == (0, True)
    assert "it aborted during conv2d" in err
    assert (err.count("asked to learn"), leftovers()) == (1, [])


@posix
def test_run_counts_an_exit_inside_a_call_as_a_crash(start, python, capfd):
    launch([str(python), "app.py", "begin(5, rule=1); os._exit(1)"])
    assert "it exited with code 1 during conv2d" in capfd.readouterr().err


HEADER = '{"pid": 1, "run": null, "recording": false}\n'
PIECES = ['{"end": 0}', '{"end": "x"}', '{"begin": {}}', '{"begin": 3}', '{"exit": []}', '{"pid"', "\0" * 9]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=20)))
def test_a_journal_torn_by_a_power_cut_is_no_crash(lines):
    assert parse(HEADER + "\n".join(lines)).crash() is None


def test_an_exception_that_windows_survived_is_no_crash():
    record = "Windows fatal exception: access violation\n"
    assert parse(HEADER + record + '{"exit": 1}').crash() is None
    assert parse(HEADER + '{"exit": 3221226505}').crash() == "aborted (0xC0000409)"


@pytest.mark.parametrize(
    ("written", "meant"),
    [(r"/M\xf6n/\u753b.py", "/Mön/画.py"), (r"C:\x86\xformers\app.py", r"C:\x86\xformers\app.py")],
)
def test_a_crashs_place_has_its_own_letters(written, meant):
    death = parse(f'Fatal Python error: Aborted\n  File "{written}", line 3 in main\n')
    assert death.place() == f"{meant} line 3"
