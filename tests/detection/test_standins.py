"""Detection against stand-in libraries, on Linux and under Wine."""

import pytest

from xcompat.detection.readings import nvrtc_files

XTX = "AMD Radeon RX 7900 XTX|gfx1100|24576|0"
IGPU = "AMD Radeon Graphics|gfx1036|512|0"
RTX = "NVIDIA GeForce RTX 4090|8.9|24564|0"
on_linux = pytest.mark.parametrize("machine", ["linux"], indirect=True)
on_windows = pytest.mark.parametrize(
    "machine", [pytest.param("windows", marks=pytest.mark.rig)], indirect=True
)


def add_driver(machine, kind="cuda", folder=None):
    return machine.install(
        kind, (folder or machine.search) / ("nvcuda.dll" if machine.windows else "libcuda.so.1")
    )


def add_hip(machine, cards, major=6, folder=None):
    dll = "amdhip64.dll" if major == 5 else f"amdhip64_{major}.dll"
    machine.variables["STANDIN_HIP_CARDS"] = cards
    return machine.install(
        f"hip{major}", (folder or machine.search) / (dll if machine.windows else f"libamdhip64.so.{major}")
    )


def nvidia(machine, cards=RTX):
    machine.torch("2.7.1+cu126", cuda="12.6", architectures="sm_50 sm_80 sm_86 sm_90")
    machine.variables["STANDIN_CUDA_CARDS"] = cards
    add_driver(machine)


def rocm(machine, cards=XTX, major=6, folder=None):
    machine.torch("2.7.1+rocm6.3", hip="6.3.42131", architectures="gfx900 gfx1030 gfx1100")
    return add_hip(machine, cards, major, folder or machine.torch_lib)


def zluda(machine, fork="lshqqytiger", folder=None):
    machine.torch("2.6.0+cu118", cuda="11.8", architectures="sm_37 sm_90")
    add_hip(machine, XTX)
    return add_driver(machine, f"zluda-{fork}", folder)


def cards(found):
    return [(card.id, card.runtime, card.architecture) for card in found.devices if card.id != "cpu"]


def findings(found):
    return [finding.id for finding in found.findings]


def test_nvidia_card_through_the_command_line(machine):
    nvidia(machine)
    found = machine.run("-m", "xcompat", "detect", "--json")
    assert (found["schema"], found["runtime"], found["findings"]) == (1, "cuda", [])
    assert found["os"] == ("windows" if machine.windows else "linux")
    assert found["devices"][0] == {
        "name": "NVIDIA GeForce RTX 4090",
        "runtime": "cuda",
        "id": "cuda:0",
        "architecture": "sm_89",
        "memory_bytes": 24564 << 20,
        "integrated": False,
        "source": "CUDA driver",
    }
    assert all(each["source"] for each in (*found["devices"], *found["libraries"], found["torch"]))


@pytest.mark.parametrize(
    ("major", "version", "suffix"),
    [(5, "5.7.31921", ""), (6, "6.2.41134", "R0600"), (7, "7.2.53211", "R0600")],
)
def test_each_hip_is_read_in_its_own_layout(machine, major, version, suffix):
    rocm(machine, "AMD Instinct|gfx900:xnack-|65536|0;APU|gfx1100|512|1", major)
    found = machine.detect()
    assert cards(found) == [("cuda:0", "rocm", "gfx900"), ("cuda:1", "rocm", "gfx1100")]
    assert [(card.memory_bytes, card.integrated) for card in found.devices[:2]] == [
        (1 << 36, False),
        (1 << 29, True),
    ]
    assert (found.library("hip").version, found.devices[0].source) == (
        version,
        f"hipGetDeviceProperties{suffix}",
    )
    assert findings(found) == []


def test_pip_installed_rocm_wins_over_the_systems(machine):
    binaries = "bin" if machine.windows else "lib"
    add_hip(machine, XTX, 5)
    hip = rocm(machine, major=7, folder=machine.site / "_rocm_sdk_core" / binaries)
    libraries = machine.site / "_rocm_sdk_libraries_gfx110X_all" / binaries
    name = "MIOpen.dll" if machine.windows else "libMIOpen.so.1"
    miopen = machine.install("vendor-library", libraries / name)
    found = machine.detect()
    assert found.library("hip").path == machine.named(hip)
    assert found.library("miopen").path == machine.named(miopen)


@pytest.mark.parametrize("fork", ["lshqqytiger", "vosen"])
def test_zluda_is_known_by_name_whatever_its_capability(machine, fork):
    zluda(machine, fork)
    machine.variables["ZLUDA_CC"] = "6.1"
    found = machine.detect()
    assert (found.runtime, found.library("zluda").version) == ("zluda", fork)
    assert cards(found) == [("cuda:0", "zluda", "gfx1100")]
    assert findings(found) == []


def test_mixed_vendors_are_listed_and_torchs_build_decides(machine):
    nvidia(machine)
    add_hip(machine, XTX)
    assert cards(machine.detect()) == [("cuda:0", "cuda", "sm_89"), (None, "rocm", "gfx1100")]
    rocm(machine)
    assert cards(machine.detect()) == [("cuda:0", "rocm", "gfx1100"), (None, "cuda", "sm_89")]


def test_an_abort_loses_only_the_fact_being_asked_for(machine):
    nvidia(machine)
    add_hip(machine, XTX)
    machine.variables["STANDIN_ABORT"] = "cuDeviceTotalMem_v2"
    found = machine.detect()
    assert cards(found) == [("cuda:0", "cuda", "sm_89"), (None, "rocm", "gfx1100")]
    assert findings(found) == ["driver-aborts"]
    ending = "0xC0000409" if machine.windows else "SIGABRT"
    assert f"aborted ({ending}) in cuDeviceTotalMem_v2" in found.findings[0].problem


def test_a_driver_that_hangs_is_reported(machine):
    nvidia(machine)
    machine.variables["STANDIN_HANG"] = "cuInit"
    found = machine.detect(options="patience=2")
    assert (found.runtime, found.library("cuda-driver").version) == ("cpu", "13.0")
    assert "hung in cuInit" in found.findings[0].problem


def test_a_cudnn_that_aborts_when_asked_its_version_is_still_listed(machine):
    zluda(machine, "vosen")
    cudnn = machine.install(
        "cudnn-vosen", machine.search / ("cudnn64_9.dll" if machine.windows else "libcudnn.so.9")
    )
    assert machine.detect().library("cudnn").version == "9.13.1"
    machine.variables["STANDIN_ABORT"] = "cudnnGetVersion"
    found = machine.detect()
    assert (found.library("cudnn").version, found.library("cudnn").path) == (None, machine.named(cudnn))
    assert (found.runtime, findings(found)) == ("zluda", [])


def test_hiding_the_integrated_gpu_as_advised_mends_the_machine(machine):
    rocm(machine, f"{IGPU};{XTX}")
    (finding,) = machine.detect().findings
    assert f"{'set' if machine.windows else 'export'} HIP_VISIBLE_DEVICES=1" in finding.fix
    machine.variables |= finding.variables
    found = machine.detect()
    assert (cards(found), findings(found)) == ([("cuda:0", "rocm", "gfx1100")], [])


def test_the_gfx_override_is_offered_only_on_linux_and_mends_the_machine(machine):
    rocm(machine, "AMD Radeon RX 6700 XT|gfx1031|12288|0")
    (finding,) = machine.detect().findings
    assert finding.id == "no-kernels-for-gpu"
    assert finding.variables == ({} if machine.windows else {"HSA_OVERRIDE_GFX_VERSION": "10.3.0"})
    machine.variables["HSA_OVERRIDE_GFX_VERSION"] = "10.3.0"
    assert findings(machine.detect()) == (["no-kernels-for-gpu"] if machine.windows else [])


def test_rocblas_files_are_looked_for_beside_the_library(machine):
    rocm(machine)
    machine.install(
        "vendor-library", machine.torch_lib / ("rocblas.dll" if machine.windows else "librocblas.so")
    )
    kernels = machine.torch_lib / "rocblas" / "library"
    kernels.mkdir(parents=True)
    (kernels / "TensileLibrary_lazy_gfx1030.dat").touch()
    assert findings(machine.detect()) == ["rocblas-files-missing"]
    (kernels / "Kernels.so-000-gfx1100.hsaco").touch()
    assert findings(machine.detect()) == []


def test_the_missing_device_packages_of_amds_build_are_named(machine):
    rocm(machine)
    machine.torch(version := "2.12.0+rocm7.14.0a20260624", hip="7.14", architectures="gfx1030 gfx1100")
    extras = [("gfx1030", "gfx1030"), ("gfx1100", "gfx1100"), ("gfx11", "gfx1100")]
    (metadata := machine.site / f"torch-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(
        "Name: torch\nRequires-Dist: filelock\n"
        + "".join(
            f'Requires-Dist: amd-torch-device-{a}=={version}; extra == "device-{b}"\n' for a, b in extras
        )
    )
    (machine.site / f"amd_torch_device_gfx1100-{version}.dist-info").mkdir()
    (finding,) = machine.detect().findings
    assert "are in amd-torch-device-gfx11, which" in finding.problem
    assert f'install "torch[device-gfx1100]=={version}" --index-url' in finding.fix
    (machine.site / f"amd_torch_device_gfx11-{version}.dist-info").mkdir()
    assert findings(machine.detect()) == []


def test_a_torch_for_another_python_is_reported_with_the_cards(machine):
    nvidia(machine)
    next(machine.torch_lib.parent.glob("_C.*")).rename(machine.torch_lib.parent / "_C.cp38-win_amd64.pyd")
    found = machine.detect()
    assert (cards(found), findings(found)) == ([(None, "cuda", "sm_89")], ["torch-import-fails"])
    assert "another Python" in found.findings[0].problem


@on_linux
def test_foreign_cudnn_and_missing_nvrtc_in_pips_layout(machine):
    nvidia(machine)
    machine.install("vendor-library", machine.site / "nvidia/cudnn/lib/libcudnn.so.9")
    machine.install("vendor-library", machine.site / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    builtins = machine.install(
        "vendor-library", machine.site / "nvidia/cuda_nvrtc/lib/libnvrtc-builtins.so.12.6"
    )
    (machine.site / "nvidia_cudnn_cu12-9.5.1.17.dist-info").mkdir()
    for harmless in ("libcudnn.so.8.9.7", "libcudnn_graph.so.9.5.1"):
        machine.install("vendor-library", machine.search / harmless)
    assert findings(machine.detect()) == []

    (machine.search / "libcudnn_graph.so.9.5.1").rename(machine.search / "libcudnn_graph.so.9.1.0")
    builtins.unlink()
    names = ("libnvrtc-builtins.so.12.6", "libnvrtc.so.12")
    toolkit = [str(machine.install("vendor-library", machine.folder / "cuda/lib64" / name)) for name in names]
    machine.variables["CUDA_HOME"] = str(machine.folder / "cuda")
    found = machine.detect()
    foreign, nvrtc = found.findings
    assert (foreign.id, str(machine.search) in foreign.fix) == ("foreign-cudnn", True)
    assert "torch==2.7.1+cu126 --index-url https://download.pytorch.org/whl/cu126" in nvrtc.fix
    assert (nvrtc.id, list(nvrtc_files(found.facts))) == ("nvrtc-missing", toolkit)


@on_linux
def test_kfd_lists_the_card_that_a_container_cannot_open(machine):
    rocm(machine, cards="")
    root = machine.folder / "root"
    gpu = "simd_count 104\ngfx_target_version 90010\nlocation_id 2560\ndrm_render_minor 128\n"
    for number, properties in (("0", "cpu_cores_count 12\nsimd_count 0\n"), ("10", gpu), ("2", None)):
        (node := root / "sys/class/kfd/kfd/topology/nodes" / number).mkdir(parents=True)
        if properties:
            (node / "properties").write_text(properties)
    found = machine.detect(options=repr(f"{root}/"))
    assert (found.runtime, cards(found)) == ("cpu", [(None, "rocm", "gfx90a")])
    assert "/dev/kfd and /dev/dri/renderD128" in found.findings[0].problem

    (root / "dev/dri").mkdir(parents=True)
    for device in ("kfd", "dri/renderD128"):
        (root / "dev" / device).touch()
    machine.variables |= {"STANDIN_HIP_CARDS": "MI210|gfx90a|65536|0", "HSA_OVERRIDE_GFX_VERSION": "9.0.0"}
    found = machine.detect(options=repr(f"{root}/"))
    assert (cards(found), findings(found)) == ([("cuda:0", "rocm", "gfx900")], [])


@on_linux
def test_wsl_has_no_kfd_and_needs_none(machine):
    rocm(machine)
    (kernel := machine.folder / "proc/sys/kernel").mkdir(parents=True)
    (kernel / "osrelease").write_text("5.15.167.4-microsoft-standard-WSL2\n")
    found = machine.detect(options=repr(f"{machine.folder}/"))
    assert (found.os, found.runtime, findings(found)) == ("wsl", "rocm", [])


@on_windows
def test_zludas_dlls_in_torchs_folder(machine):
    zluda(machine)
    machine.install("vendor-library", machine.torch_lib / "cublas64_11.dll")
    machine.install("zluda-library", machine.torch_lib / "cudart64_110.dll")
    assert findings(machine.detect()) == ["zluda-cudart", "zluda-dlls-missing"]
    machine.install("zluda-library", machine.torch_lib / "cublas64_11.dll")
    machine.install("vendor-library", machine.torch_lib / "cudart64_110.dll")
    assert findings(machine.detect()) == []
    (machine.torch_lib / "cublas64_11.dll").write_bytes(b"zluda, cut short")
    assert findings(machine.detect()) == ["torch-import-fails"]


def load_by_hand(machine):
    """SD.Next's way. Returns the paths, and code that loads them."""
    names = ("rocblas.dll", "cublas64_11.dll") if machine.windows else ("librocblas.so.4", "libcublas.so.11")
    files = [
        zluda(machine, folder=machine.folder / ".zluda"),
        machine.install("vendor-library", machine.folder / "sdk" / names[0]),
        machine.install("zluda-library", machine.folder / ".zluda" / names[1]),
    ]
    paths = [machine.named(file) for file in files]
    return paths, f"import ctypes\nfor path in {paths!a}: ctypes.CDLL(path)\n"


ASK = "import json\nfrom xcompat.detection.loaded import *\nprint(json.dumps(app_loaded_libraries()))"


def test_the_apps_own_loads_are_repeated_in_the_child(machine):
    paths, loads = load_by_hand(machine)
    assert machine.run("-c", loads + ASK) == paths
    assert machine.detect().runtime != "zluda"
    found = machine.detect(before=loads)
    assert (found.runtime, found.library("cublas").path, findings(found)) == ("zluda", paths[2], [])


@pytest.mark.parametrize("kind", ["cuda", "zluda-vosen"])
def test_nothing_is_repeated_that_a_child_finds_by_itself(machine, kind):
    driver = add_driver(machine, kind, machine.folder / "elsewhere" if kind == "cuda" else None)
    assert machine.run("-c", f"import ctypes\nctypes.CDLL({machine.named(driver)!a})\n{ASK}") == []


@pytest.mark.parametrize("failure", ["ImportError", "Exception('Version mismatch')"])
def test_a_python_without_a_working_cffi_gets_the_same_answers(machine, failure):
    rocm(machine)
    add_driver(machine, "zluda-vosen")
    with_cffi = machine.detect()
    assert (with_cffi.library("hip").version, len(with_cffi.facts.cuda.gpus)) == ("6.2.41134", 1)
    (machine.site / "cffi.py").write_text(f"open(__file__ + '.tried', 'w').close(); raise {failure}")
    assert machine.detect() == with_cffi
    assert (machine.site / "cffi.py.tried").exists()


def test_detection_loads_no_vendor_code_into_its_caller(machine):
    nvidia(machine)
    script = (
        "import json, sys, xcompat\nfrom xcompat.detection.loaded import loaded_libraries\n"
        "print(json.dumps([xcompat.detect().runtime, len(loaded_libraries()), 'cffi' in sys.modules]))"
    )
    assert machine.run("-c", script) == ["cuda", 0, False]


def test_the_fingerprint_follows_the_stack(machine):
    script = (
        "import json\nfrom xcompat.detection.fingerprint import *\nprint(json.dumps(stack_fingerprint()))"
    )
    hip = rocm(machine)
    seen = [machine.run("-c", script)]
    assert machine.run("-c", f"import ctypes\nctypes.CDLL({machine.named(hip)!a})\n{script}") == seen[0]
    assert machine.run("-c", f"import sys\nsys.executable += '3'\n{script}") == seen[0]
    for change in (
        lambda: hip.write_bytes(b"another build"),
        lambda: add_driver(machine),
        lambda: (machine.site / "torchvision-0.22.1.dist-info").mkdir(),
        lambda: (machine.torch_lib.parent / "version.py").write_text("__version__ = '2.8.0'"),
    ):
        change()
        seen.append(machine.run("-c", script))
        assert seen[-1] not in seen[:-1]
