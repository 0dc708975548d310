"""What the cache's key depends on, and how its files survive trouble."""

import json
import os
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from support.processes import command, linux_only, script
from support.reports import CPU, NVIDIA, plant, report

import xcompat
from xcompat.detection import system
from xcompat.pipeline import probe_run
from xcompat.store import cache, reports
from xcompat.variables import set_variables, users_environment

KEY = "from xcompat.store.reports import stack_key\nprint(stack_key())\n"


@pytest.fixture
def probes(monkeypatch):
    """Stands in for the examination, and lists the earlier report that each probe started from."""
    started = []

    def run(self, earlier, without):
        started.append(earlier)
        return report(devices=(CPU,), full=self._full, seconds=len(started))

    monkeypatch.setattr(probe_run.ProbeRun, "run", run)
    return started


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A stand-in for an installed torch."""
    folder = tmp_path / "site-packages"
    (folder / "torch" / "lib").mkdir(parents=True)
    for name in ("__init__.py", "version.py", "lib/libtorch_cuda.so", "lib/libcudnn.so.9"):
        (folder / "torch" / name).write_text("__version__ = '2.7.0'\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    return folder


@pytest.mark.parametrize(
    "name",
    [
        *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"),
        *("MIOPEN_FIND_MODE", "TORCH_CUDNN_V8_API_DISABLED", "DISABLE_ADDMM_CUDA_LT", "NVIDIA_TF32_OVERRIDE"),
        *("ONEDNN_MAX_CPU_ISA", "ZLUDA", "LD_PRELOAD", "LD_LIBRARY_PATH", "PYTHONPATH"),
    ],
)
def test_a_relevant_variable_changes_the_key(monkeypatch, name):
    before = reports.stack_key()
    monkeypatch.setenv(name, "7")
    assert reports.stack_key() != before


@pytest.mark.parametrize(
    "file",
    [
        "torch/version.py",
        "torch/lib/libtorch_cuda.so",
        "torch/lib/libcudnn.so.9",
        "nvidia_cudnn_cu12-9.1.dist-info",
    ],
)
def test_another_build_or_library_changes_the_key(site, file):
    before = reports.stack_key()
    (site / file).write_text("__version__ = '2.8.0+another'\n")
    assert reports.stack_key() != before


@pytest.mark.parametrize(
    ("reading", "value"), [("driver_versions", ("999.1", None)), ("adapters", ["a new card"])]
)
def test_another_driver_or_card_changes_the_key(monkeypatch, reading, value):
    before = reports.stack_key()
    monkeypatch.setattr(system, reading, lambda root: value)
    assert reports.stack_key() != before


@pytest.mark.parametrize("name", ["__version__"])
def test_another_version_of_the_probe_probes_again(monkeypatch, probes, name):
    xcompat.probe()
    monkeypatch.setattr(reports, name, "another")
    xcompat.probe()
    assert len(probes) == 2


@linux_only
@pytest.mark.parametrize(
    ("variable", "file"),
    [("LD_PRELOAD", "shim.so"), ("LD_LIBRARY_PATH", "libcudnn.so.9"), ("PYTHONPATH", "sitecustomize.py")],
)
def test_an_injected_file_changes_the_key_when_it_changes(tmp_path, monkeypatch, variable, file):
    monkeypatch.setenv(variable, str(tmp_path / file if variable == "LD_PRELOAD" else tmp_path))
    (tmp_path / file).write_text("old")
    before = reports.stack_key()
    (tmp_path / file).write_text("newer")
    assert reports.stack_key() != before


def test_a_preload_is_steered_by_the_variables_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "shim.so").write_bytes(b"\0BREAK_THIS\0LOCAL_RANK\0PWD\0")
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "shim.so"))
    before = reports.stack_key()
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("PWD", "/elsewhere")
    assert reports.stack_key() == before
    monkeypatch.setenv("BREAK_THIS", "12")
    assert reports.stack_key() != before


def test_ranks_folders_and_our_own_repairs_leave_the_key_alone(tmp_path, monkeypatch):
    before, environment = reports.stack_key(), users_environment()
    restore = set_variables({"HSA_OVERRIDE_GFX_VERSION": "10.3.0", "MIOPEN_USER_DB_PATH": "C:\\a;b"})
    try:
        assert users_environment() == environment and reports.stack_key() == before
    finally:
        restore()
    for name in (
        "RANK",
        "LOCAL_RANK",
        "WORLD_SIZE",
        "MASTER_PORT",
        "TORCHELASTIC_RUN_ID",
        "TORCH_NCCL_DEBUG",
    ):
        monkeypatch.setenv(name, "3")
    (tmp_path / "sitecustomize.py").write_text("# Python never loads one from the script's folder.")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert reports.stack_key() == before


def test_importing_torch_and_xcompat_run_leave_the_key_alone(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("# Found through PYTHONPATH.")
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    )
    before, after = script(f"{KEY}import torch\n{KEY}").split()
    assert before == after == command("run", "--", sys.executable, "-c", KEY).stdout.strip()


def test_a_stored_report_serves_until_more_is_asked(probes):
    first = xcompat.probe()
    assert xcompat.probe() == xcompat.probe("cpu") == first and len(probes) == 1
    assert xcompat.probe(full=True).full and probes[1] == first
    assert xcompat.probe().full and len(probes) == 2
    xcompat.probe(refresh=True)
    assert probes[2] is None


def test_a_refresh_leaves_no_older_verdict_on_the_same_device(probes):
    plant(report({"conv2d onednn": "crash"}, (CPU,)), "cpu")
    plant(other := report(devices=(NVIDIA,)), "cuda:0")
    assert xcompat.probe(refresh=True) == xcompat.probe("cpu")
    assert xcompat.probe("cuda:0") == other


@pytest.mark.parametrize(
    "open_ended", [report({"fft": "inconclusive"}, (CPU,)), report(devices=(CPU,), finished=False)]
)
def test_an_open_report_is_resumed(probes, open_ended):
    plant(open_ended)
    assert xcompat.probe().settled and probes == [open_ended]


@pytest.mark.parametrize(
    ("waited", "asked", "again"),
    [(5, 5, False), (5, 2, False), (5, None, False), (5, 60, True), (0.3, None, True)],
)
def test_a_hang_is_tested_again_for_someone_who_will_wait_longer(probes, waited, asked, again):
    reports.store(reports.report_name(reports.stack_key(), None), report({"fft": "hang"}, (CPU,)), waited)
    xcompat.probe(timeout=asked)
    assert len(probes) == again
    assert all(result.status == "ok" for earlier in probes for result in earlier.results)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "\0" * len(text),
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"schema":1', '"schema":99'),
        lambda text: text.replace('"ok"', '"splendid"'),
        lambda text: text.replace('"fft"', '"teleport"'),
        lambda text: json.dumps(json.loads(text) | {"timeout": "soon"}),
    ],
)
def test_a_torn_or_foreign_file_is_probed_again(probes, damage):
    xcompat.probe()
    (file,) = cache.files(reports.FOLDER)
    file.write_text(damage(file.read_text()))
    assert xcompat.probe() == xcompat.probe()
    assert probes == [None, None]


def test_a_reader_never_sees_half_a_file():
    values = [{"text": letter * 200_000} for letter in "ab"]
    cache.store("race", "x.json", values[0])
    writers = [
        threading.Thread(target=lambda each=each: [cache.store("race", "x.json", each) for _ in range(60)])
        for each in values
    ]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert cache.load("race", "x.json") in values
    assert os.listdir(cache.cache_dirs()[0] / "race") == ["x.json"]


def test_old_reports_are_dropped():
    small = replace(report(devices=(CPU,)), results=(), finished=False)
    for number in range(reports.KEPT_FILES + 3):
        reports.store(f"{number}.json", small)
    assert len(cache.files(reports.FOLDER)) == reports.KEPT_FILES


@linux_only
@pytest.mark.parametrize("home", ["under a file", "none"])
def test_a_home_that_cannot_be_written_still_probes_once(tmp_path, monkeypatch, probes, home):
    (tmp_path / "file").touch()
    for name in ("XCOMPAT_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    monkeypatch.chdir(tmp_path)
    if home == "none":  # As for a container's user who is not in /etc/passwd.
        monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert xcompat.probe() == xcompat.probe() and len(probes) == 1
    assert sorted(os.listdir()) == ["file", f"xcompat-{os.getuid()}"]


def test_with_nowhere_to_write_the_probe_still_answers(tmp_path, monkeypatch, probes, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XCOMPAT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert xcompat.probe().settled
    assert "XCOMPAT_CACHE_DIR" in capsys.readouterr().err


def test_the_cache_folder_may_be_quoted_as_cmd_leaves_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XCOMPAT_CACHE_DIR", f'"{tmp_path / "my caché"}" ')
    assert cache.cache_dirs() == [tmp_path / "my caché"]


@linux_only
@pytest.mark.parametrize("value", ["", "/srv/elsewhere"])
def test_the_users_folders_are_where_platformdirs_puts_them(monkeypatch, value):
    import platformdirs

    monkeypatch.setenv("XDG_CACHE_HOME", value)
    monkeypatch.setenv("XDG_CONFIG_HOME", value)
    assert cache.user_folder("cache") == Path(platformdirs.user_cache_dir("xcompat"))
    assert cache.user_folder("config") == Path(platformdirs.user_config_dir("xcompat"))


def test_those_who_waited_take_the_result_even_if_it_is_open_or_they_asked_for_a_refresh(monkeypatch):
    name, waiting, found = reports.report_name(reports.stack_key(), None), threading.Event(), []

    class Listener(xcompat.progress.Progress):
        def step(self, *_):
            waiting.set()

    monkeypatch.setattr(probe_run.ProbeRun, "run", lambda *_: report(devices=(CPU,)))
    rank = threading.Thread(target=lambda: found.append(xcompat.probe(refresh=True, progress=Listener())))
    with reports.probe_lock(name, lambda: None):
        rank.start()
        assert waiting.wait(30)
        plant(theirs := report({"fft": "inconclusive"}, (CPU,)))
    rank.join(30)
    assert found == [theirs]


def test_the_probe_goes_on_without_a_lock(monkeypatch, probes):
    monkeypatch.setitem(sys.modules, "filelock", None)
    assert xcompat.probe().settled
