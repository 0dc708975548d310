"""Detection against AMD's own runtimes and headers, with no GPU."""

import re
import subprocess

import pytest
from support import rigs
from support.standins import Machine

from xcompat.detection.vendor import DECLARATIONS, HIP_LAYOUTS, PROPERTIES_BYTES

pytestmark = pytest.mark.rig
HEADERS = [
    ("hip/debian", 5, "hipGetDeviceProperties"),
    ("hip/later", 6, "hipGetDevicePropertiesR0600"),
    ("rocm/root", 7, "hipGetDevicePropertiesR0600"),
]


def header_options(source):
    rig, folder = source.split("/")
    return "-D__HIP_PLATFORM_AMD__", "-isystem", str(rigs.folder(rig) / folder / "usr/include")


def layout_checks(struct, function):
    checks = [f"offsetof({struct}, {field}) == {at}" for field, at in HIP_LAYOUTS[function].items()]
    return [*checks, f"sizeof({struct}) <= {PROPERTIES_BYTES}"]


@pytest.mark.parametrize("compiler", ["gcc", "x86_64-w64-mingw32-gcc"])
@pytest.mark.parametrize(("source", "major", "function"), HEADERS)
def test_declarations_and_offsets_match_the_header(compiler, source, major, function):
    lines = ["#include <stddef.h>", "#include <hip/hip_runtime_api.h>"]
    checks = ["sizeof(hipError_t) == sizeof(int)", *layout_checks("hipDeviceProp_t", function)]
    if major >= 6:
        lines.append("#include <hip/hip_deprecated.h>")
        checks += layout_checks("hipDeviceProp_tR0000", "hipGetDeviceProperties")
    declared = re.findall(r"^int (hip\w+)\((.*)\);", DECLARATIONS, re.MULTILINE)
    assert len(declared) == DECLARATIONS.count(" hip")
    for name, parameters in declared:
        if name == function or name not in HIP_LAYOUTS:
            parameters = parameters.replace("void *properties", "hipDeviceProp_t *")
            checks.append(f"__builtin_types_compatible_p(__typeof__({name}), hipError_t({parameters}))")
    program = "\n".join([*lines, *(f'_Static_assert({check}, "{check}");' for check in checks)])
    command = [compiler, *header_options(source), "-fsyntax-only", "-x", "c", "-"]
    done = subprocess.run(command, input=program, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("source", "major", "function"), HEADERS[:2])  # The real HIP 7 lists a card itself.
def test_a_standin_that_fills_amds_own_struct_is_read_right(machine, source, major, function):
    name = f"amdhip64_{major}.dll" if machine.windows else f"libamdhip64.so.{major}"
    machine.install(f"hip{major}", machine.search / name, "-DREAL_HEADER", *header_options(source))
    machine.variables["STANDIN_HIP_CARDS"] = "Radeon|gfx1100:xnack-|24576|0;APU|gfx1030|512|1"
    assert [
        (gpu.architecture, gpu.memory_bytes, gpu.integrated, gpu.source)
        for gpu in machine.detect().facts.hip.gpus
    ] == [
        ("gfx1100", 24 << 30, False, function),
        ("gfx1030", 1 << 29, True, function),
    ]


@pytest.mark.parametrize(
    ("folder", "version"), [("debian/usr/lib/x86_64-linux-gnu", "5."), ("conda/lib", "6.3.")]
)
def test_a_real_runtime_gives_its_version_and_no_false_finding(standins, tmp_path, folder, version):
    machine = Machine(standins, tmp_path)
    machine.torch("2.7.1+rocm6.3", hip="6.3.42131")
    machine.search = rigs.folder("hip") / folder
    found = machine.detect()
    assert found.library("hip").version.startswith(version)
    assert found.library("hip").path.startswith(str(machine.search.resolve()))
    assert found.facts.hip.status in (100, 101)
    assert (found.runtime, found.findings) == ("cpu", ())
