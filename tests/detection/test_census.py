"""The descriptor census: on stand-ins, on Linux and under Wine, and on the real cuDNN and MIOpen."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.stacks import stacks
from support.standins import Machine

from xcompat.policy.wording import census_lines
from xcompat.probing.results import Descriptor, Result
from xcompat.records import from_json

__all__ = ["stacks"]
CENSUS = """
import json, sys
from xcompat.detection.model import Library
from xcompat.probing import census
from xcompat.probing.supervisor import Supervisor
from xcompat.records import to_json

libraries = [Library(name, path=path) for name, path in zip(sys.argv[2::2], sys.argv[3::2])]
with Supervisor(census.ENTRY, float(sys.argv[1])) as worker:
    print(json.dumps(to_json(census.take_census(worker, libraries))))
"""
SOLVERS = [f"{name} convolution" for name in ("forward", "backward-data", "transposed")]
NO_SOLVERS = {f"MIOPEN_DEBUG_CONV_{name}": "0" for name in ("DIRECT", "GEMM", "WINOGRAD", "IMPLICIT_GEMM")}
BACKEND_TYPES = range(44)
WORDS = {"BN": "batch-norm", "BWD": "backward", "FWD": "forward", "RNG": "random", "SDPA": "attention"}
WORDS |= {"MOE": "experts", "OPERATION": "", "SCALE": "", "STATISTICS": ""}


def by_key(descriptors):
    return {each["name"] if each["number"] is None else each["number"]: each for each in descriptors}


def census_of(machine, kind, *loaded_before, timeout=30):
    path = machine.install(
        kind, machine.torch_lib / ("cudnn64_9.dll" if machine.windows else "libcudnn.so.9")
    )
    return by_key(machine.run("-c", CENSUS, str(timeout), *loaded_before, "cudnn", machine.named(path)))


def having(status, census):
    return {key for key, each in census.items() if each["status"] == status}


def test_an_abort_costs_only_its_own_descriptor(machine):
    if machine.windows:  # Each death there costs a new interpreter.
        machine.variables["STANDIN_CUDNN_TYPES"] = ",".join(
            str(n) for n in BACKEND_TYPES if n not in (11, 12)
        )
    census = census_of(machine, "cudnn")
    assert {11, 12} <= having("crash", census)
    assert {10, 13, 17, "Convolution", "RNN"} <= having("ok", census)
    assert sorted(census[12]["needed_by"]) == ["conv_backward_data", "conv_transpose"]
    assert ("aborted (0xC0000409)" if machine.windows else "aborted (SIGABRT)") in census[12]["detail"]


@pytest.mark.parametrize("has_cffi", [True, False])
def test_vosens_cudnn_has_only_the_legacy_descriptors(machine, has_cffi):
    if not has_cffi:
        (machine.site / "cffi.py").write_text("raise ImportError")
    census = census_of(machine, "cudnn-vosen")
    assert having("unsupported", census) == set(BACKEND_TYPES)
    assert {"Tensor", "Filter", "Convolution"} <= having("ok", census)


def test_a_library_that_refuses_aborts_and_hangs(machine):
    machine.variables |= {
        "STANDIN_UNSUPPORTED": "cudnnCreateRNNDescriptor",
        "STANDIN_ABORT": "cudnnCreateConvolutionDescriptor",
        "STANDIN_HANG": "cudnnCreateDropoutDescriptor",
    }
    census = census_of(machine, "cudnn-vosen", timeout=2)
    statuses = [census[name]["status"] for name in ("Convolution", "RNN", "Dropout", "SpatialTransformer")]
    assert statuses == ["crash", "unsupported", "hang", "ok"]


def test_zludas_cudnn_is_asked_although_miopen_was_loaded_first(machine):
    miopen = machine.install(
        "vendor-library", machine.search / ("MIOpen.dll" if machine.windows else "libMIOpen.so")
    )
    census = census_of(machine, "cudnn-vosen", "miopen", machine.named(miopen))
    assert census["Filter"]["api"] == "cudnn-legacy"


@pytest.mark.rig
@pytest.mark.parametrize(
    ("variables", "has_cffi", "missing"),
    [
        ({}, True, []),
        ({}, False, []),
        ({"HIP_VISIBLE_DEVICES": "1"}, True, ["MIOpen's handle is refused"]),
        (NO_SOLVERS, True, [f"MIOpen's solver for {name} is missing" for name in SOLVERS]),
    ],
    ids=["healthy", "without cffi", "no card", "no solvers"],
)
def test_the_real_miopen_names_what_it_lacks(rocm, standins, tmp_path, variables, has_cffi, missing):
    machine = Machine(standins, tmp_path)
    machine.python, machine.variables = rocm.python_with_memory, rocm.card("gfx1100", tmp_path) | variables
    if not has_cffi:
        (machine.site / "cffi.py").write_text("raise ImportError")
    census = [
        from_json(Descriptor, each) for each in machine.run("-c", CENSUS, "30", "miopen", str(rocm.miopen))
    ]
    failed = [Result(op, "miopen", "float32", "error", "cuda:0") for op in ("conv2d", "conv_transpose2d")]
    assert [line.partition(";")[0] for line in census_lines(census, failed)] == missing
    if not missing:
        assert {"handle", *SOLVERS} <= {each.name for each in census if each.status == "ok"}


def test_a_library_that_does_not_load_gives_no_verdict(machine):
    (damaged := machine.torch_lib / "cudnn64_9.dll").write_text("cut short")
    assert machine.run("-c", CENSUS, "30", "cudnn", machine.named(damaged)) == []


@pytest.fixture
def real_cudnn():
    for folder in sys.path:
        if Path(folder, "nvidia/cudnn/lib/libcudnn.so.9").exists():
            return Path(folder, "nvidia/cudnn")
    return pytest.skip("needs cuDNN 9: pip install --no-deps nvidia-cudnn-cu13")


def real_census(real_cudnn, environment):
    command = [sys.executable, "-c", CENSUS, "30", "cudnn", real_cudnn / "lib/libcudnn.so.9"]
    return by_key(json.loads(subprocess.check_output(command, env=environment)))


def test_the_real_cudnn_shows_exactly_the_injected_faults(real_cudnn, stacks):
    healthy, broken = (
        real_census(real_cudnn, stacks.environment(s)) for s in ("healthy", "11=fail,12=abort")
    )
    changed = {key: each["status"] for key, each in broken.items() if each != healthy[key]}
    assert changed == {11: "unsupported", 12: "crash"}
    assert {key for key, each in healthy.items() if each["needed_by"]} <= having("ok", healthy)


def test_the_names_follow_cudnns_header(real_cudnn, stacks):
    header = (real_cudnn / "include/cudnn_graph.h").read_text()
    constants = re.findall(r"CUDNN_BACKEND_(\w+)_DESCRIPTOR\s*=\s*(\d+)", header)
    assert constants
    census = real_census(real_cudnn, stacks.environment("healthy"))
    for constant, number in constants:
        if int(number) in BACKEND_TYPES:
            words = [WORDS.get(word, word.lower()[:4]) for word in constant.split("_")]
            assert all(word in census[int(number)]["name"] for word in words), constant
