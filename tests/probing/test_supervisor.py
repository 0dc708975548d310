"""The supervisor, against real children that really die."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest
from support.light_worker import Act, Done
from support.processes import TESTS, Family, linux_only, script, until

from xcompat.errors import XcompatError
from xcompat.probing import supervisor
from xcompat.probing.results import Reading
from xcompat.probing.supervisor import StartFailed, Supervisor

pytestmark = linux_only
ENTRY = "support.light_worker"
SHORT = 0.5
PRELUDE = f"""
import sys
sys.path.append({TESTS!r})
from support.light_worker import Act
from xcompat.probing.supervisor import Supervisor

def statuses():
    with Supervisor({ENTRY!r}, 30) as worker:
        return [worker.run(Act(act)).status for act in ("abort", "nothing")]
"""


@pytest.fixture(scope="module", params=["forked", "spawned, as on Windows"])
def either(request):
    with Supervisor(ENTRY, 30, {} if request.param == "forked" else {"NO_FORK": "1"}) as worker:
        yield worker


@pytest.fixture
def worker():
    with Supervisor(ENTRY, 30) as worker:
        yield worker


@pytest.mark.parametrize(
    ("act", "status", "detail"),
    [
        ("abort", "crash", "SIGABRT"),
        ("segfault", "crash", "SIGSEGV"),
        ("exit", "crash", "exited with code 0"),
        ("kill", "inconclusive", "SIGKILL"),
        ("hang", "hang", "within 0.5 s"),
        ("hang with the lock", "hang", "within 0.5 s"),
        ("flood for ever", "hang", "within 0.5 s"),
        ("kill the context", "error", "illegal memory access"),
    ],
)
def test_blames_the_task_that_ended_the_worker_and_resumes(either, act, status, detail):
    before = either.run(Act("nothing", says="an earlier task's words\n"))
    reply = either.run(Act(act, says="the cause\n"), SHORT if status == "hang" else None)
    after = either.run(Act("nothing"))
    assert (before.status, reply.status, after.status) == ("ok", status, "ok")
    assert detail in reply.detail
    assert (type(reply), reply.reading) == (Done, Reading("silence", SHORT) if status == "hang" else None)
    assert after.pid != before.pid
    assert not os.path.exists(f"/proc/{before.pid}")
    if reply.ended:
        assert reply.stderr.startswith("the cause")


def test_keeps_the_head_and_tail_of_a_long_backtrace(either):
    stderr = either.run(Act("abort", says="the cause\n" + "a frame\n" * 5000 + "the end")).stderr
    assert stderr.startswith("the cause") and stderr.endswith("the end") and len(stderr) < 5000


def test_a_flood_that_looks_like_replies_changes_no_verdict():
    with Supervisor(ENTRY, 30) as fresh:
        assert fresh.run(Act("flood")).status == "ok"


def test_a_restart_does_not_repeat_the_imports(worker):
    hello = worker.hello()
    worker.run(Act("abort"))
    assert worker.hello() is hello


def test_output_from_a_sitecustomize_is_not_taken_for_a_message(tmp_path):
    noise = "import os; os.write(1, b'{\"type\": \"gone\"}\\n\\xff no newline' * 9999); os.write(2, b'hi' * 99999)"
    (tmp_path / "sitecustomize.py").write_text(noise)
    with Supervisor(ENTRY, 30, {"PYTHONPATH": str(tmp_path)}) as noisy:
        assert noisy.run(Act("abort", says="the cause")).stderr == "the cause"
        assert noisy.run(Act("nothing")).status == "ok"


def test_a_hang_at_exit_holds_nothing_up():
    family = Family()
    with Supervisor(ENTRY, 30, family.variables) as stubborn:
        assert stubborn.run(Act("hang at exit")).status == "ok"
        assert family.alive()
    assert family.dies_out()


@pytest.mark.parametrize(
    ("act", "cause"), [("abort", "SIGABRT"), ("raise", "ImportError: libtorch.so"), ("hang", "no answer")]
)
def test_a_worker_that_cannot_import_fails_with_the_cause(monkeypatch, act, cause):
    if act == "hang":
        monkeypatch.setattr(supervisor, "START_SECONDS", SHORT)
    family = Family()
    with Supervisor(ENTRY, SHORT, {"AT_IMPORT": act, **family.variables}) as broken:
        with pytest.raises(StartFailed, match=cause):
            broken.run(Act("nothing"))
        assert family.dies_out()


def test_a_missing_interpreter_is_a_clear_error(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(StartFailed, match="Python cannot be started"):
        Supervisor(ENTRY, 30)


def test_a_death_in_the_opening_is_not_the_tasks_fault(worker, tmp_path):
    worker.opening = (Act("abort"),)
    reply = worker.run(Act("nothing", tell=str(tmp_path / "ran")))
    assert reply.status == "crash" and reply.at_start
    assert not (tmp_path / "ran").exists()


def test_the_opening_runs_once_in_each_life(worker, tmp_path):
    mark = tmp_path / "opened"
    worker.opening = (Act("nothing", tell=str(mark)),)
    worker.run(Act("nothing"))
    mark.unlink()
    worker.run(Act("abort"))
    assert not mark.exists()
    worker.run(Act("nothing"))
    assert mark.exists()


def test_a_bug_in_the_worker_is_not_a_verdict_on_a_kernel(worker):
    with pytest.raises(XcompatError, match="please report"):
        worker.run(Act("raise"))


@pytest.mark.parametrize(
    "blameless",
    [
        Act("abort", phase="reference"),
        Act("hang", phase="reference"),
        Act("abort", says="[ZLUDA] MIOpen failed: 4\n"),
    ],
)
def test_a_death_in_the_reference_or_for_lack_of_memory_is_inconclusive(worker, blameless):
    assert worker.run(blameless, 1.0).status == "inconclusive"


@pytest.mark.parametrize("act", ["abort", "kill the context"])
def test_a_background_death_blames_no_foreground_task(worker, act):
    ticket = worker.begin(Act(act, after=0.1))
    assert worker.run(Act("nothing", after=0.3)).status == "ok"
    assert worker.collect(ticket) is None


def test_a_context_that_died_in_the_background_earlier_blames_no_one(worker):
    worker.begin(Act("kill the context"))
    worker.collect(worker.begin(Act("nothing", after=0.2)))
    assert worker.run(Act("nothing")).status == "ok"


def test_a_foreground_death_is_blamed_and_finished_background_work_is_kept(worker):
    finished, unfinished = worker.begin(Act("nothing")), worker.begin(Act("hang"))
    assert worker.run(Act("abort", after=0.2)).status == "crash"
    assert worker.collect(finished).status == "ok"
    assert worker.collect(unfinished) is None


def test_a_background_hang_is_given_up_on(worker):
    worker.timeout = SHORT
    assert worker.collect(worker.begin(Act("hang"))) is None
    assert worker.run(Act("nothing"), 30).status == "ok"


@pytest.mark.parametrize(
    ("compiles", "work", "status"),
    [
        (True, Act("compile"), "ok"),
        (False, Act("compile", says="Compilation is in progress. Please wait...\n"), "ok"),
        (False, Act("compile"), "hang"),
        (True, Act("spin"), "hang"),
        (True, Act("hang"), "hang"),
    ],
)
def test_compiling_is_told_from_hanging(worker, compiles, work, status):
    worker.compiles = compiles
    assert worker.run(work, 0.75).status == status


def test_an_endless_compile_is_inconclusive(worker, monkeypatch):
    monkeypatch.setattr(supervisor, "_LONGEST_COMPILE_SECONDS", 0.5)
    worker.compiles = True
    reply = worker.run(Act("compile for ever"), 0.75)
    assert reply.status == "inconclusive" and reply.detail.startswith("still compiling")
    assert reply.reading.measure == "compiling"


def test_closing_from_another_thread_starts_no_new_worker():
    family, errors = Family(), []
    closing = Supervisor(ENTRY, 30, family.variables)
    closing.hello()

    def keep_asking():
        try:
            while True:
                closing.run(Act("nothing", after=0.05))
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=keep_asking, daemon=True)
    thread.start()
    time.sleep(0.1)
    closing.close()
    thread.join(30)
    assert errors and family.dies_out()


def _start_parent(tmp_path, work, timeout, family):
    code = f"""{PRELUDE}
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
with Supervisor({ENTRY!r}, {timeout}) as worker:
    print(worker.run(Act({work}, tell={str(tmp_path / "busy")!r})).status)
"""
    pipe = subprocess.PIPE
    parent = subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | family.variables, stdout=pipe, stderr=pipe, text=True
    )
    assert until((tmp_path / "busy").exists)
    return parent


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_no_process_outlives_its_parent(tmp_path, ending):
    family = Family()
    parent = _start_parent(tmp_path, "'hang with the lock'", 600, family)
    assert len(family.alive()) > 1
    parent.send_signal(getattr(signal, ending))
    parent.communicate(timeout=30)
    assert family.dies_out()


def test_time_spent_suspended_is_not_a_hang(tmp_path):
    parent = _start_parent(tmp_path, "'nothing', after=2.0", 1.5, Family())
    parent.send_signal(signal.SIGSTOP)
    time.sleep(1.6)
    parent.send_signal(signal.SIGCONT)
    assert parent.communicate(timeout=30)[0] == "ok\n"


@pytest.mark.parametrize(
    "host",
    [
        "import threading; threading.Thread(target=lambda: print(statuses())).start()",
        """
        import asyncio, io
        sys.stderr, sys.stdin = io.StringIO(), None
        async def cell():
            print(statuses())
        asyncio.run(cell())
        """,
        """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=lambda: print(statuses()), daemon=True)
        child.start()
        child.join()
        """,
        "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(statuses())",
    ],
    ids=["thread", "notebook", "daemonic child", "SIGCHLD ignored"],
)
def test_works_in_any_kind_of_process(host):
    assert script(PRELUDE + textwrap.dedent(host)) == "['crash', 'ok']"
