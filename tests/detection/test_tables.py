"""The GPU table, the words of the fixes, and the small parsers."""

import re
import shutil
import subprocess

import pytest

from xcompat import fixes
from xcompat.detection import gpus, system
from xcompat.detection.places import library_name
from xcompat.detection.vendor import read_properties


@pytest.mark.parametrize(
    ("card", "targets", "runs"),
    [
        ("sm_89", "sm_80 sm_86", True),
        ("sm_80", "sm_86", False),
        ("sm_120", "sm_90 sm_100", False),
        ("sm_120", "sm_90 compute_90", True),
        ("sm_103", "sm_100a", False),
        ("sm_103", "sm_100f", True),
        ("gfx942:sramecc+:xnack-", "gfx942:xnack-", True),
        ("gfx1031", "gfx1030", False),
        ("gfx1031", "gfx10-3-generic", True),
        ("gfx1010", "gfx10-3-generic gfx11-generic", False),
        ("gfx942", "gfx9-generic", False),
        ("gfx1201", "gfx12-generic", True),
        ("gfx1250", "gfx12-generic", False),
    ],
)
def test_which_kernels_run_on_which_card(card, targets, runs):
    assert gpus.has_kernels(card, targets.split()) is runs


@pytest.mark.parametrize(
    ("card", "wheel", "override"),
    [
        ("gfx1032", "gfx1030 gfx1100", "10.3.0"),
        ("gfx1103", "gfx1030 gfx1100", "11.0.0"),
        ("gfx90c:xnack-", "gfx900", "9.0.0"),
        ("gfx1101", "gfx1100 gfx1101", None),
        ("gfx1032", "gfx1100", None),
        ("gfx1010", "gfx1030", None),
        ("gfx1151", "gfx1100", None),
        (None, "gfx1030", None),
    ],
)
def test_only_known_overrides_are_given_and_only_where_needed(card, wheel, override):
    assert gpus.gfx_override(card, wheel.split()) == override


def test_aotriton_opt_in_is_for_cards_that_aotriton_knows():
    asked = ("gfx1200", "gfx1030", "gfx942", "sm_90", None)
    assert [card for card in asked if gpus.needs_aotriton_opt_in(card)] == ["gfx1200"]


def test_jetson_thor_has_a_wheel():
    assert gpus.cuda_wheel("sm_110", 13).id == "cu130"


def test_the_gpu_table_is_consistent():
    table = gpus.table()
    names = [entry.id for entry in table.amd]
    assert len(set(names)) == len(names)
    assert all(entry.evidence for entry in (*table.amd, *table.cuda_wheels))
    assert all(
        entry.override in names and entry.override[:-1] == entry.id[:-1]
        for entry in table.amd
        if entry.override
    )


@pytest.mark.parametrize("os", ["linux", "windows"])
def test_every_fix_reads_whole_without_facts(os):
    for name, entry in fixes.entries().items():
        words = fixes.fix(name, os)
        assert entry.evidence
        assert words.endswith(".")
        assert not re.search(r"[{}]|None|" + ("export |LD_LIBRARY" if os == "windows" else "`set "), words), (
            name
        )


def test_facts_stay_text_in_a_fix():
    assert "Take /a{set}b out" in fixes.fix("foreign-cudnn", "linux", folder="/a{set}\x1b[2Jb")
    assert fixes.set_command("A", "x & y", "windows") == 'set "A=x & y"'


@pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")
def test_a_shell_reads_back_the_value_of_a_set_command():
    value = "it's $HOME; `id`"
    script = fixes.set_command("A", value, "linux") + '; printf %s "$A"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == value


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/usr/lib/libcuda.so.580.95.05", "cuda-driver"),
        ("C:\\Windows\\System32\\AMDHIP64_7.DLL", "hip"),
        ("libnvrtc-b51b459d.so.12", "nvrtc"),
        ("nvrtc-builtins64_118.dll", "nvrtc-builtins"),
        ("libhsa-runtime64.so.1", "hsa"),
        ("cublasLt64_11.dll", "cublaslt"),
        ("_rocm_sdk_libraries\\bin\\libhipblaslt.dll", "hipblaslt"),
        ("libcudnn_interposer.so", None),
        ("libnvrtc.alt.so.13", None),
        ("cublas64_11.dll.bak", None),
        ("libcudnn.so.9.old", None),
    ],
)
def test_libraries_are_known_by_file_name(path, name):
    assert library_name(path) == name


def test_an_unknown_hip_layout_still_gives_name_and_architecture():
    data = b"Radeon gfx900".ljust(2000, b"\0") + b"gfx1250:xnack-".ljust(6000, b"\0")
    gpu = read_properties(data, "hipGetDevicePropertiesR0600")
    assert (gpu["name"], gpu["architecture"], gpu.get("memory_bytes")) == ("Radeon gfx900", "gfx1250", None)


@pytest.mark.skipif(system.system_name() == "windows", reason="Windows has no /proc")
@pytest.mark.parametrize(
    "words", ["x86_64 Kernel Module  580.95.05  Tue", "Open Kernel Module for x86_64  580.95.05  Release"]
)
def test_nvidias_driver_version_is_read_from_proc(tmp_path, words):
    (folder := tmp_path / "proc/driver/nvidia").mkdir(parents=True)
    (folder / "version").write_text(f"NVRM version: NVIDIA UNIX {words}\nGCC version:  gcc version 12.2.0\n")
    assert system.driver_versions(f"{tmp_path}/") == ("580.95.05", None)
