"""Detection against the real HIP 7.2 and rocBLAS, on cards that execute nothing. torch is only its files."""

import pytest
from support.standins import Machine

from xcompat.detection import classify
from xcompat.detection.model import TorchView

pytestmark = pytest.mark.rig
PRODUCT = """
import ctypes
rocblas, handle = ctypes.CDLL("librocblas.so.5"), ctypes.c_void_p()
assert rocblas.rocblas_create_handle(ctypes.byref(handle)) == 0
one, matrix = ctypes.pointer(ctypes.c_float(1)), (ctypes.c_float * 64)()
print(rocblas.rocblas_sgemm(handle, 111, 111, 8, 8, 8, one, matrix, 8, matrix, 8, one, matrix, 8))
"""


@pytest.fixture
def radeon(rocm, standins, tmp_path):
    def build(architecture, **variables):
        machine = Machine(standins, tmp_path)
        machine.torch("2.11.0+rocm7.2", hip="7.2.53211", architectures="gfx1100 gfx1103 gfx1201")
        machine.python = rocm.python_with_memory
        machine.variables = rocm.card(architecture, tmp_path) | variables
        return machine

    return build


def detect(machine):
    return machine.detect(options=repr(f"{machine.folder}/"))


def cards(found):
    return [(card.id, card.architecture) for card in found.devices if card.id != "cpu"]


@pytest.mark.parametrize(
    ("architecture", "variables"), [("gfx1100", {}), ("gfx1201", {"HIP_VISIBLE_DEVICES": "0,1"})]
)
def test_a_supported_card_is_listed_once_with_no_finding(radeon, architecture, variables):
    found = detect(radeon(architecture, **variables))
    assert (found.runtime, cards(found), found.findings) == ("rocm", [("cuda:0", architecture)], ())
    assert (found.devices[0].memory_bytes, found.devices[0].integrated) == (24 << 30, False)
    assert found.facts.hip.gpus[0].pci == found.facts.listed_gpus[0].pci
    assert found.library("hip").version.startswith("7.2.")
    assert found.library("miopen").source == "miopenGetVersion"
    assert architecture in found.facts.kernel_files["rocblas"]

    blind = classify(found.facts, TorchView(found.torch))
    assert [(each.id, each.problem[:13]) for each in blind.findings] == [("gpu-not-used", "HIP lists the")]
    assert classify(found.facts, TorchView(found.torch, asked_for_gpus=False)).findings == ()


def test_a_card_that_rocblas_aborts_on_is_found_and_the_override_mends_it(radeon):
    machine = radeon("gfx1103")
    with pytest.raises(AssertionError, match=r"Cannot read .*TensileLibrary"):
        machine.run("-c", PRODUCT)
    (finding,) = detect(machine).findings
    assert (finding.id, finding.variables) == (
        "rocblas-files-missing",
        {"HSA_OVERRIDE_GFX_VERSION": "11.0.0"},
    )
    machine.variables |= finding.variables
    found = detect(machine)
    assert (cards(found), found.findings) == ([("cuda:0", "gfx1100")], ())
    assert machine.run("-c", PRODUCT) == 0


@pytest.mark.parametrize(
    "setting",
    [
        "HIP_VISIBLE_DEVICES=1",
        "CUDA_VISIBLE_DEVICES=1",
        "ROCR_VISIBLE_DEVICES=1",
        "HSA_OVERRIDE_GFX_VERSION=gfx1100",
        "HSA_OVERRIDE_GFX_VERSION=11.9.0",
        "HSA_OVERRIDE_GFX_VERSION=",
    ],
)
def test_the_variable_that_hides_the_card_is_named(radeon, setting):
    name, value = setting.split("=")
    harmless = {"HSA_OVERRIDE_GFX_VERSION": "11.0.0", "ROCR_VISIBLE_DEVICES": "0"}
    found = detect(radeon("gfx1100", **harmless | {name: value}))
    assert (found.runtime, cards(found)) == ("cpu", [(None, "gfx1100")])
    (finding,) = found.findings
    assert finding.problem == f"HIP finds no card under {setting}."
    assert f"`unset {name}`" in finding.fix
